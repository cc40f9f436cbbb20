# Writes the files in INPUTS to OUTPUT as strings in kiln::preludes, each named after its file.
set(text "#include <string_view>\n\nnamespace kiln::preludes {\n")
foreach(input IN LISTS INPUTS)
  get_filename_component(name "${input}" NAME_WE)
  file(READ "${input}" content)
  string(APPEND text "extern const std::string_view ${name} = R\"kiln(${content})kiln\";\n")
endforeach()
file(WRITE "${OUTPUT}" "${text}}  // namespace kiln::preludes\n")
