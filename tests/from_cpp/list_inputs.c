/* The header is C. */
#include <kiln/kiln.h>
#include <stdio.h>

int main(int argc, char** argv) {
  KilnModel* model = NULL;
  KilnError* error = kiln_model_load(argc > 1 ? argv[1] : NULL, NULL, &model);
  puts(error != NULL ? kiln_error_message(error) : kiln_model_input(model, 0)->description);
  kiln_error_free(error);
  kiln_model_free(model);
}
