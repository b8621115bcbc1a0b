/* A kernel written in Python would take ten times as long, and could not pass on every argument unchanged. */
#include "runtime/binding/dispatch.h"

#define LIBRARY "libtorch_cpu.so"
#define STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
#define MOST_TAGS 64
#define TENSOR_WORDS 32 /* c10::TensorImpl has no more */

/* The start of c10::KernelFunction, and room for the rest of it or of whatever begins with one. All that may be zero.
 */
typedef struct kernel {
    void *functor;
    off_boxed_kernel *function;
    void *rest[30];
} kernel;

/* What a list or a string has after its reference counts. */
typedef struct counted {
    void *virtual_table;
    uint64_t reference_counts;
    union {
        off_values items;
        off_text text;
    };
} counted;

static struct {
    void *(*dispatcher)(void);
    kernel (*register_fallback)(void *dispatcher, uint16_t key, kernel *function, off_text *debug);
    void (*deregister_fallback)(void *dispatcher, uint16_t key);
    kernel (*computed_kernel)(const off_operator *entry, uint16_t key);
    int32_t (*aoti_torch_get_dim)(const off_value *tensor, int64_t *out);
    int32_t (*aoti_torch_get_storage_offset)(const off_value *tensor, int64_t *out);
    int32_t (*aoti_torch_get_sizes)(const off_value *tensor, int64_t **out);
    int32_t (*aoti_torch_get_strides)(const off_value *tensor, int64_t **out);
    int32_t (*aoti_torch_get_dtype)(const off_value *tensor, int32_t *out);
    off_boxed_kernel *redispatch;
} theirs;

struct off_keys off_keys;
static off_value_kind kinds[MOST_TAGS];
static size_t keys_word; /* of a tensor */
static bool is_ready;

/* What the first call, which is of an operator made for the purpose, is to show. */
static struct {
    uint16_t passing_key; /* its fallback only passes calls on */
    uint64_t tensor_keys;
} sample;

void off_pass_on(off_call call) {
    theirs.redispatch(NULL, call.operator, call.keys, call.stack);
}

off_value_kind off_kind_of(const off_value *value) {
    return value->tag < MOST_TAGS ? kinds[value->tag] : OFF_VALUE_OTHER;
}

const off_values *off_items_of(const off_value *list) {
    return &((const counted *)list->object)->items;
}

const off_text *off_text_of(const off_value *text) {
    return &((const counted *)text->object)->text;
}

bool off_read_tensor(const off_value *value, off_tensor *out) {
    uint64_t keys = ((const uint64_t *)value->object)[keys_word];
    *out = (off_tensor){.storage = ((const off_tensor_start *)value->object)->storage};
    return !keys ||
           (!(keys & ~off_keys.plain) && out->storage &&
            !(theirs.aoti_torch_get_dim(value, &out->dimensions) | theirs.aoti_torch_get_dtype(value, &out->dtype) |
              theirs.aoti_torch_get_storage_offset(value, &out->offset) |
              theirs.aoti_torch_get_sizes(value, &out->sizes) | theirs.aoti_torch_get_strides(value, &out->strides)));
}

/* The sample's arguments are: a tensor of shape [3], [5, 7], "text", None, 11, 0.5, True and a device. */
static bool learn(const off_operator *entry, const off_values *stack) {
    static const off_value_kind expected[] = {OFF_VALUE_TENSOR, OFF_VALUE_LIST,  OFF_VALUE_TEXT,  OFF_VALUE_PLAIN,
                                              OFF_VALUE_PLAIN,  OFF_VALUE_PLAIN, OFF_VALUE_PLAIN, OFF_VALUE_PLAIN};
    const off_value *given = stack->begin;
    if (stack->end - given != OFF_COUNT(expected) || given[4].bits != 11 ||
        entry->name.length != strlen("offplan::sample"))
        return false;
    for (size_t tag = 0; tag < MOST_TAGS; tag++)
        kinds[tag] = OFF_VALUE_OTHER;
    for (size_t i = 0; i < OFF_COUNT(expected); i++) {
        if (given[i].tag >= MOST_TAGS || kinds[given[i].tag] != OFF_VALUE_OTHER)
            return false;
        kinds[given[i].tag] = expected[i];
    }
    while (keys_word < TENSOR_WORDS && ((const uint64_t *)given->object)[keys_word] != sample.tensor_keys)
        keys_word++;
    const off_values *items = off_items_of(&given[1]);
    off_tensor tensor;
    theirs.redispatch = theirs.computed_kernel(entry, sample.passing_key).function;
    return keys_word < TENSOR_WORDS && off_read_tensor(given, &tensor) && tensor.dimensions == 1 &&
           *tensor.sizes == 3 && items->end - items->begin == 2 && items->begin[1].bits == 7 &&
           off_text_of(&given[2])->length == 4;
}

static void fall_back(void *functor, const off_operator *const *operator, uint64_t keys, off_values *stack) {
    (void)functor;
    if (is_ready)
        off_observe_call((off_call){operator, keys & ~off_keys.own, stack});
    else
        is_ready = learn(*operator, stack);
}

static bool find_functions(void) {
#define FIND(name) off_torch_function(LIBRARY, #name, (void *)&theirs.name)
    return FIND(aoti_torch_get_dim) && FIND(aoti_torch_get_storage_offset) && FIND(aoti_torch_get_sizes) &&
           FIND(aoti_torch_get_strides) && FIND(aoti_torch_get_dtype) &&
           off_torch_function(LIBRARY, "_ZN3c1010Dispatcher13realSingletonEv", (void *)&theirs.dispatcher) &&
           off_torch_function(LIBRARY,
                              "_ZN3c1010Dispatcher16registerFallbackENS_11DispatchKeyENS_14KernelFunctionE" STRING,
                              (void *)&theirs.register_fallback) &&
           off_torch_function(LIBRARY, "_ZN3c1010Dispatcher19deregisterFallback_ENS_11DispatchKeyE",
                              (void *)&theirs.deregister_fallback) &&
           off_torch_function(LIBRARY,
                              "_ZNK3c104impl13OperatorEntry31getComputedKernelForDispatchKeyENS_11DispatchKeyE",
                              (void *)&theirs.computed_kernel);
#undef FIND
}

static void register_fallback(uint16_t key, off_boxed_kernel *function) {
    off_text debug = {0};
    debug.characters = debug.within;
    theirs.register_fallback(theirs.dispatcher(), key, &(kernel){.function = function}, &debug);
}

void off_replace_fallback(uint16_t key, off_boxed_kernel *function) {
    theirs.deregister_fallback(theirs.dispatcher(), key);
    register_fallback(key, function);
}

static PyObject *install_kernel(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned short key;
    unsigned long long sets[6];
    if (!PyArg_ParseTuple(arguments, "HHK(KKKKK)", &key, &sample.passing_key, &sets[5], &sets[0], &sets[1], &sets[2],
                          &sets[3], &sets[4]) ||
        !find_functions())
        return NULL;
    off_keys = (struct off_keys){sets[0], sets[1], sets[2], sets[3], sets[4]};
    sample.tensor_keys = sets[5];
    register_fallback(key, fall_back);
    return Py_NewRef(Py_None);
}

static PyObject *kernel_is_ready(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(is_ready);
}

PyMethodDef off_dispatch_functions[] = {
    {"install_kernel", install_kernel, METH_VARARGS, NULL},
    {"kernel_is_ready", kernel_is_ready, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
