#include "extension.h"

PyMethodDef jpeg_functions[] = {{0}};
