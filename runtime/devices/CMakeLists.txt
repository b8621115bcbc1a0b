add_library(
  off_devices STATIC
  cpu.c
  cuda.c
  cuda_arena.c
  cuda_driver.c
  cuda_lanes.c
  cuda_marks.c
  cuda_staging.c
  cuda_stalls.c
  cuda_stamps.c
  cuda_stopwatch.c
  cuda_streams.c
  device.c
  disk_tier.c
  host_memory.c
  leases.c
  nvml.c
  origin.c
  origin_notes.c
  spill_file.c
  spill_folder.c spill_views.c)
target_link_libraries(off_devices PUBLIC off_base Threads::Threads ${CMAKE_DL_LIBS} PRIVATE off::cuda_headers)
