# Writes OUTPUT, a source file that defines a digest of every file under SOURCES.
file(GLOB_RECURSE files "${SOURCES}/*")
foreach(path IN LISTS files)
  file(SHA256 "${path}" one)
  string(APPEND all "${one}")
endforeach()
string(SHA256 id "${all}")
file(WRITE "${OUTPUT}" "#include <string_view>\n"
     "namespace kiln { std::string_view build_id() { return \"${id}\"; } }\n")
