/* Walks the run of ordinary tar headers that makes up nearly every shard, without the GIL.
 *
 * It stops at anything else (a link, a long name, damage, the end), which `tar.py` then deals with.
 * `_walk.pyi` documents the call. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <string.h>
#include <unistd.h>

enum { BLOCK = 512, NAME = 100, MOST_AT_ONCE = 4096 };

typedef struct {
    char name[NAME + 1];
    long long offset, size;
} Member;

/* One read often holds the next headers too: a PAX header's successor, or the one after a caption. */
typedef struct {
    int file;
    long long start, stop;
    unsigned char data[7 * BLOCK];
} Reader;

static const unsigned char *block_at(Reader *reader, long long at) {
    if (at < reader->start || at + BLOCK > reader->stop) {
        reader->start = at;
        reader->stop = at + pread(reader->file, reader->data, sizeof reader->data, at);
    }
    return at + BLOCK <= reader->stop ? reader->data + (at - reader->start) : NULL;
}

/* Digits, then only spaces and zeros. Negative for any other spelling. */
static long long octal(const unsigned char *field, int length) {
    long long value = 0;
    int at = 0;
    for (; at < length && field[at] >= '0' && field[at] <= '7'; at++) value = 8 * value + field[at] - '0';
    for (int rest = at; rest < length; rest++)
        if (field[rest] && field[rest] != ' ') return -1;
    return at ? value : -1;
}

/* The size that a header states, or a negative number unless it is sound. */
static long long size_in(const unsigned char *header) {
    if (!header) return -1;
    int sum = 8 * ' ';
    for (int at = 0; at < BLOCK; at++) sum += header[at];
    for (int at = 148; at < 156; at++) sum -= header[at];
    return octal(header + 148, 8) == sum ? octal(header + 124, 12) : -1;
}

static bool read_member(Reader *reader, long long at, Member *member) {
    const unsigned char *header = block_at(reader, at);
    long long size = size_in(header);
    if (size > 0 && size <= BLOCK && header[156] == 'x') { /* PAX records, which mostly hold only a time. */
        const unsigned char *records = block_at(reader, at + BLOCK);
        if (!records || memmem(records, size, "path=", 5) || memmem(records, size, "size=", 5)) return false;
        size = size_in(header = block_at(reader, at += 2 * BLOCK));
    }
    if (size < 0 || header[156] != '0' || header[345]) return false;

    int skipped = header[0] == '.' && header[1] == '/' ? 2 : 0;
    *member = (Member){.offset = at + BLOCK, .size = size};
    memcpy(member->name, header + skipped, NAME - skipped);
    const char *name = member->name;
    size_t length = strlen(name);
    bool is_tidy = length && name[0] != '/' && name[length - 1] != '/' && name[length - 1] != '.';
    return is_tidy && !strstr(name, "./") && !strstr(name, "//");
}

static PyObject *walk(PyObject *self, PyObject *arguments) {
    Reader reader = {0};
    long long at, length, largest;
    if (!PyArg_ParseTuple(arguments, "iLLL", &reader.file, &at, &length, &largest)) return NULL;
    Member *members = PyMem_Malloc(MOST_AT_ONCE * sizeof(Member));
    if (!members) return PyErr_NoMemory();

    Py_ssize_t count = 0;
    Py_BEGIN_ALLOW_THREADS
    for (Member *next = members; count < MOST_AT_ONCE && read_member(&reader, at, next); next++, count++) {
        if (next->size > largest || next->offset + next->size > length) break;
        at = next->offset + (next->size + BLOCK - 1) / BLOCK * BLOCK;
    }
    Py_END_ALLOW_THREADS

    PyObject *found = PyList_New(count);
    for (Py_ssize_t i = 0; found && i < count; i++) {
        PyObject *name = PyUnicode_DecodeUTF8(members[i].name, strlen(members[i].name), "surrogateescape");
        PyObject *member = Py_BuildValue("NLL", name, members[i].offset, members[i].size);
        if (member)
            PyList_SET_ITEM(found, i, member);
        else
            Py_CLEAR(found);
    }
    PyMem_Free(members);
    return Py_BuildValue("NL", found, at);
}

static PyMethodDef methods[] = {{"walk", walk, METH_VARARGS, NULL}, {0}};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_walk", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__walk(void) { return PyModule_Create(&module); }
