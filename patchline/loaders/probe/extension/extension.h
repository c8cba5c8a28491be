/* What the extension's files share. Each file defines a table of functions, and module.c registers the tables. */
#define _GNU_SOURCE
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

extern PyMethodDef file_functions[], header_functions[];

extern PyMethodDef shard_functions[];
