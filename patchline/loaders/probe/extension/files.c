#include "extension.h"

PyMethodDef file_functions[] = {{0}};
