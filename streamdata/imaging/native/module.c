/* The kernel's Python face; `_kernel.pyi` documents it. Every argument is checked here, and each call
 * releases the GIL once for all of its images. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

enum { MOST_VIEWS = 64, LARGEST_OUTPUT = 65535 };

typedef struct {
    Py_ssize_t count;
    Py_buffer *buffers;
} Images;

typedef struct {
    Py_buffer geometry, out;
    Format format;
} View;

static void release_images(Images *images) {
    for (Py_ssize_t i = 0; i < images->count; i++) PyBuffer_Release(&images->buffers[i]);
    PyMem_Free(images->buffers);
}

static bool borrow_images(PyObject *list, Images *images) {
    *images = (Images){0, PyMem_Calloc(PyList_GET_SIZE(list) + 1, sizeof(Py_buffer))};
    if (!images->buffers) return PyErr_NoMemory();
    for (; images->count < PyList_GET_SIZE(list); images->count++) {
        PyObject *image = PyList_GET_ITEM(list, images->count);
        if (PyObject_GetBuffer(image, &images->buffers[images->count], PyBUF_C_CONTIGUOUS) < 0) return false;
    }
    return true;
}

static bool is_raw(const Py_buffer *image) {
    return image->ndim == 3 && image->itemsize == 1 && image->shape[2] == 3 && image->shape[0] <= INT32_MAX &&
           image->shape[1] <= INT32_MAX;
}

static bool is_valid(Axis axis, int size) {
    return axis.start >= 0 && axis.length > 0 && axis.length <= INT32_MAX - axis.start && axis.offset >= 0 &&
           (int64_t)axis.offset + size <= axis.resized;
}

static size_t image_bytes(const Format *format) {
    return 3 * element_size(format->element) * format->width * format->height;
}

static bool borrow_view(PyObject *tuple, Py_ssize_t images, View *view) {
    Format *f = &view->format;
    int element;
    if (!PyArg_ParseTuple(tuple, "y*w*(ii)ppi(fff)(fff)", &view->geometry, &view->out, &f->width, &f->height,
                          &f->bicubic, &f->channels_last, &element, &f->scale[0], &f->scale[1], &f->scale[2],
                          &f->bias[0], &f->bias[1], &f->bias[2]))
        return false;
    f->element = element;
    bool valid = Py_MIN(f->width, f->height) > 0 && Py_MAX(f->width, f->height) <= LARGEST_OUTPUT &&
                 element >= UINT8 && element <= FLOAT32 &&
                 (size_t)view->geometry.len == images * sizeof(Geometry) &&
                 (size_t)view->out.len == images * image_bytes(f);
    for (Py_ssize_t i = 0; valid && i < images; i++) {
        const Geometry *geometry = (const Geometry *)view->geometry.buf + i;
        valid = is_valid(geometry->x, f->width) && is_valid(geometry->y, f->height);
    }
    if (!valid) PyErr_SetString(PyExc_ValueError, "a view's geometry or output does not fit its format");
    return valid;
}

/* Decodes what any view needs of an image, once, and makes every view from that. */
static bool render_one(const Passes *passes, const Py_buffer *image, Py_ssize_t row, const View *views,
                       Py_ssize_t view_count, Scratch scratch[2]) {
    Box all = {INT32_MAX, INT32_MAX, 0, 0};
    for (Py_ssize_t v = 0; v < view_count; v++) {
        Box box = box_needed((const Geometry *)views[v].geometry.buf + row, &views[v].format);
        all = (Box){Py_MIN(all.left, box.left), Py_MIN(all.top, box.top), Py_MAX(all.right, box.right),
                    Py_MAX(all.bottom, box.bottom)};
    }
    Pixels pixels;
    if (is_raw(image)) {
        pixels = (Pixels){image->buf, 3 * image->shape[1], image->len, {0, 0, image->shape[1], image->shape[0]}};
        if (all.right > pixels.box.right || all.bottom > pixels.box.bottom) return false;
    } else if (!jpeg_decode(image->buf, image->len, all, &scratch[0], &pixels)) {
        return false;
    }
    for (const View *view = views; view < views + view_count; view++) {
        uint8_t *out = (uint8_t *)view->out.buf + row * image_bytes(&view->format);
        if (!resample(passes, &pixels, (const Geometry *)view->geometry.buf + row, &view->format, &scratch[1], out))
            return false;
    }
    return true;
}

static PyObject *render(PyObject *self, PyObject *arguments) {
    PyObject *image_list, *view_list, *done = NULL;
    int portable = false;
    if (!PyArg_ParseTuple(arguments, "O!O!|p", &PyList_Type, &image_list, &PyList_Type, &view_list, &portable))
        return NULL;
    Py_ssize_t view_count = PyList_GET_SIZE(view_list);
    if (view_count < 1 || view_count > MOST_VIEWS)
        return PyErr_Format(PyExc_ValueError, "there must be from 1 to %d views", MOST_VIEWS);

    Images images;
    View views[MOST_VIEWS] = {0};
    bool ready = borrow_images(image_list, &images);
    for (Py_ssize_t v = 0; ready && v < view_count; v++)
        ready = borrow_view(PyList_GET_ITEM(view_list, v), images.count, &views[v]);
    if (ready && (done = PyBytes_FromStringAndSize(NULL, images.count))) {
        const Passes *passes = portable ? &portable_passes : best_passes();
        char *flags = PyBytes_AS_STRING(done);
        Scratch scratch[2] = {0};
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < images.count; i++)
            flags[i] = render_one(passes, &images.buffers[i], i, views, view_count, scratch);
        free(scratch[0].data), free(scratch[1].data);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t v = 0; v < view_count; v++) PyBuffer_Release(&views[v].geometry), PyBuffer_Release(&views[v].out);
    release_images(&images);
    return done;
}

static PyObject *measure(PyObject *self, PyObject *arguments) {
    PyObject *image_list, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "O!", &PyList_Type, &image_list)) return NULL;
    Images images;
    if (borrow_images(image_list, &images) &&
        (result = PyByteArray_FromStringAndSize(NULL, images.count * sizeof(int32_t[2])))) {
        int32_t(*sizes)[2] = (void *)PyByteArray_AS_STRING(result);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < images.count; i++) {
            const Py_buffer *image = &images.buffers[i];
            if (is_raw(image))
                sizes[i][0] = image->shape[1], sizes[i][1] = image->shape[0];
            else if (!jpeg_measure(image->buf, image->len, sizes[i]))
                sizes[i][0] = sizes[i][1] = 0;
        }
        Py_END_ALLOW_THREADS
    }
    release_images(&images);
    return result;
}

static PyObject *bind_libjpeg(PyObject *self, PyObject *arguments) {
    const char *library;
    return PyArg_ParseTuple(arguments, "y", &library) ? PyBool_FromLong(jpeg_bind(library)) : NULL;
}

static PyObject *instructions(PyObject *self, PyObject *none) { return PyUnicode_FromString(best_passes()->name); }

static PyMethodDef methods[] = {{"render", render, METH_VARARGS, NULL},
                                {"measure", measure, METH_VARARGS, NULL},
                                {"bind_libjpeg", bind_libjpeg, METH_VARARGS, NULL},
                                {"instructions", instructions, METH_NOARGS, NULL},
                                {0}};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModule_Create(&module); }
