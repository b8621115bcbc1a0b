add_library(off_plans STATIC check.c outline.c plan.c read.c scan.c take.c write.c)
target_link_libraries(off_plans PUBLIC off_base off::jansson)
