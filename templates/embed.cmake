# Writes the C++ source that holds the templates: cmake -DOUTPUT=file -DTEMPLATES=a.cuh,b.cuh -P embed.cmake
string(REPLACE "," ";" paths "${TEMPLATES}")
set(entries "")
foreach(path IN LISTS paths)
  file(READ "${CMAKE_CURRENT_LIST_DIR}/${path}" text)
  string(APPEND entries "    {\"${path}\", R\"template(${text})template\"sv},\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"templates/embedded.h\"

std::span<const kernelgen::EmbeddedTemplate> kernelgen::embedded_templates() {
  using namespace std::string_view_literals;
  static constexpr EmbeddedTemplate kTemplates[] = {
${entries}  };
  return kTemplates;
}
")
