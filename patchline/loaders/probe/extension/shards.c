#include "extension.h"

PyMethodDef shard_functions[] = {{0}};
