# Defines curail::curail, curail::static and curail::simulator. `scope` is GLOBAL or empty.
function(_curail_import include_dir library_dir major scope)
  add_library(curail::curail SHARED IMPORTED ${scope})
  set_target_properties(curail::curail PROPERTIES
    IMPORTED_LOCATION "${library_dir}/libcurail.so.${major}"
    IMPORTED_SONAME "libcurail.so.${major}")

  add_library(curail::static STATIC IMPORTED ${scope})
  set_target_properties(curail::static PROPERTIES
    IMPORTED_LOCATION "${library_dir}/libcurail.a"
    INTERFACE_LINK_LIBRARIES "pthread;dl;rt;util;m")

  add_library(curail::simulator SHARED IMPORTED ${scope})
  set_target_properties(curail::simulator PROPERTIES
    IMPORTED_LOCATION "${library_dir}/libcurail_sim.so"
    IMPORTED_SONAME libcurail_sim.so)

  set_target_properties(curail::curail curail::static curail::simulator PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")
endfunction()
