/* A kernel of ours in PyTorch's dispatcher, which gets every operator call of the threads that ask for it, and the
 * means to read those calls. The layouts here are checked when it is installed. Nothing here needs the GIL. */
#ifndef OFF_DISPATCH_H
#define OFF_DISPATCH_H

#include "runtime/binding/storage.h"

/* c10::IValue. */
typedef struct off_value {
    union {
        uint64_t bits;
        void *object;
    };
    uint32_t tag;
} off_value;

/* std::vector<IValue>. A call's arguments are at its end, and are replaced by the results. */
typedef struct off_values {
    off_value *begin, *end, *capacity;
} off_values;

/* std::string. */
typedef struct off_text {
    const char *characters;
    size_t length;
    char within[16];
} off_text;

/* The start of an entry in the table of operators. */
typedef struct off_operator {
    off_text name, overload;
} off_operator;

typedef struct off_call {
    const off_operator *const *operator;
    uint64_t keys; /* below our own */
    off_values *stack;
} off_call;

typedef enum off_value_kind {
    OFF_VALUE_PLAIN, /* its tag and bits are all there is to it */
    OFF_VALUE_TENSOR,
    OFF_VALUE_LIST,
    OFF_VALUE_TEXT,
    OFF_VALUE_OTHER
} off_value_kind;

typedef struct off_tensor {
    off_storage *storage; /* NULL if it is undefined */
    int64_t dimensions, offset, *sizes, *strides;
    int32_t dtype;
} off_tensor;

/* Dispatch keys, as sets. */
extern struct off_keys {
    uint64_t own, plain, autocast, modes;
    uint64_t below_autograd; /* one that no plain call has, at which Python has kernels for some operators */
} off_keys;

typedef void off_boxed_kernel(void *functor, const off_operator *const *operator, uint64_t keys, off_values *stack);

/* For all threads, and for good. No other thread may be in the dispatcher. */
void off_replace_fallback(uint16_t key, off_boxed_kernel *function);

/* Gets each call, and must pass it on. */
void off_observe_call(off_call call);
/* An exception of PyTorch's unwinds through the caller. */
void off_pass_on(off_call call);

off_value_kind off_kind_of(const off_value *value);
const off_values *off_items_of(const off_value *list);
const off_text *off_text_of(const off_value *text);
/* False unless its storage, dtype and layout are all there is to its values. */
bool off_read_tensor(const off_value *value, off_tensor *out);

#endif
