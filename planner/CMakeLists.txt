# Compiles in the Lua files, as the table off_lua_sources.
set(rows "")
foreach(name fields.lua library.lua sandbox.lua policies/auto.lua policies/activations.lua policies/layers.lua
             policies/optimizer.lua policies/recompute.lua)
  set(path ${PROJECT_SOURCE_DIR}/lua/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(SIZE ${path} size)
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes ${hex})
  string(APPEND rows "    {\"${name}\", (const unsigned char[]){${bytes}}, ${size}},\n")
endforeach()
file(CONFIGURE OUTPUT lua_sources.c
  CONTENT "#include \"planner/policy/sandbox.h\"\n\nconst off_lua_source off_lua_sources[] = {\n${rows}    {0},\n};\n")

add_library(off_planner STATIC
  model/curve.c model/grains.c model/pool.c model/problem.c model/simulate.c
  rewrite/casts.c rewrite/cycles.c rewrite/early.c rewrite/families.c rewrite/fold.c rewrite/host_split.c
  bound/bound.c bound/coarse.c bound/lp.c bound/normal.c
  search/attempt.c search/booking.c search/choose.c search/dispatch.c search/early_plan.c search/explore.c
  search/homes.c search/host_plan.c search/least.c search/moves.c search/neighbour.c search/refuse.c search/retime.c
  search/schedule.c search/search.c search/select.c search/solve.c search/variant.c
  policy/fields.c policy/policy.c policy/sandbox.c policy/view.c policy/watchdog.c
  compare.c generate.c show.c ${CMAKE_CURRENT_BINARY_DIR}/lua_sources.c)
target_link_libraries(off_planner PUBLIC off_plans off_profile PRIVATE off::lua m)
