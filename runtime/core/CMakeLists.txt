add_library(off_runtime STATIC
  departures.c early.c evict.c guard.c homes.c host_access.c inference.c place.c plan_index.c ranks.c recipes.c
  recording.c residency.c runtime.c schedule.c shelf.c sleep.c stats.c timeline.c training.c writes.c)
target_link_libraries(off_runtime PUBLIC off_plans off_devices off_base off::jansson m)

add_library(offrt SHARED $<TARGET_OBJECTS:off_runtime>)
target_link_libraries(offrt PRIVATE $<TARGET_PROPERTY:off_runtime,LINK_LIBRARIES>)
target_link_options(offrt PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(offrt PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
