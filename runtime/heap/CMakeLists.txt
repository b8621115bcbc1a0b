add_library(off_heap STATIC cuda_heap.c heap.c heap_pages.c redirect.c sweeper.c)
target_link_libraries(off_heap PUBLIC off_devices PRIVATE off::cuda_headers)
