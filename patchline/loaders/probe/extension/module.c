/* The module `_extension`. Its functions each work through many files with the interpreter lock released. */
#include "extension.h"

static int add_functions(PyObject *module) {
    PyMethodDef *tables[] = {file_functions, header_functions, shard_functions};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0) return -1;
    return 0;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_functions}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_extension", .m_slots = slots};

PyMODINIT_FUNC PyInit__extension(void) { return PyModuleDef_Init(&definition); }
