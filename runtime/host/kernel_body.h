/* The kernel, written once. A variant includes this after it has defined:
 *
 *   KERNEL, TARGET               the function's name, and the attribute that allows its instructions
 *   floats, words, shorts        vectors with equally many float, uint32_t and uint16_t
 *   square_root, widen, narrow, from_float16, to_float16
 *
 * It uses no fused or approximate instruction. Memory is the limit in any case, and this way a run gives the same
 * results on every processor. */
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define LANES ((int64_t)(sizeof(floats) / sizeof(float)))

#define EXPONENT_BITS 0x7F800000u
#define BFLOAT16_NAN 0x7FC00000u

/* With five streams the processor's own prefetcher falls behind, and it stops at each page. */
#define PREFETCH_VALUES 256

INLINE words choose(words mask, words if_set, words otherwise) {
    return (if_set & mask) | (otherwise & ~mask);
}

/* To nearest, ties to even. The result is in the upper half of each word. */
INLINE words round_to_bfloat16(floats value) {
    words bits = (words)value, rounded = bits + 0x7FFFu + (bits >> 16 & 1u);
    words is_nan = (words)(value != value); // NOLINT(misc-redundant-expression)
    return choose(is_nan, (words){0} + BFLOAT16_NAN, rounded) & 0xFFFF0000u;
}

/* What storing and loading again would give. */
INLINE floats round_to(off_dtype dtype, floats value) {
    return dtype == OFF_BFLOAT16 ? (floats)round_to_bfloat16(value) : from_float16(to_float16(value));
}

INLINE floats load(const void *array, off_dtype dtype, int64_t index) {
    if (dtype == OFF_FLOAT32) {
        floats value;
        __builtin_prefetch((const void *)((uintptr_t)array + (index + PREFETCH_VALUES) * sizeof(float)));
        memcpy(&value, (const float *)array + index, sizeof value);
        return value;
    }
    shorts bits;
    __builtin_prefetch((const void *)((uintptr_t)array + (index + PREFETCH_VALUES) * sizeof(uint16_t)));
    memcpy(&bits, (const uint16_t *)array + index, sizeof bits);
    return dtype == OFF_BFLOAT16 ? (floats)(widen(bits) << 16) : from_float16(bits);
}

INLINE void store(void *array, off_dtype dtype, int64_t index, floats value) {
    if (dtype == OFF_FLOAT32) {
        memcpy((float *)array + index, &value, sizeof value);
        return;
    }
    shorts bits = dtype == OFF_BFLOAT16 ? narrow(round_to_bfloat16(value) >> 16) : to_float16(value);
    memcpy((uint16_t *)array + index, &bits, sizeof bits);
}

/* Where gradients stay zero, as for a rare token, a moment would decay to a subnormal number and stick there. Many
 * processors take a hundred times as long over those. */
INLINE floats store_moment(float *array, int64_t index, floats value) {
    value = (floats)((words)value & ~(words)(((words)value & EXPONENT_BITS) == 0));
    store(array, OFF_FLOAT32, index, value);
    return value;
}

INLINE floats load_weight(const off_operands *o, int64_t index) {
    floats weight = load(o->before->weights, o->weight_dtype, index);
    if (o->weight_dtype == OFF_FLOAT32)
        return weight;
    floats master = load(o->before->masters, OFF_FLOAT32, index);
    return (floats)choose((words)(round_to(o->weight_dtype, master) == weight), (words)master, (words)weight);
}

INLINE floats load_gradient(const off_factors *f, const off_operands *o, int64_t index, floats weight) {
    floats gradient = load(o->gradients, o->gradient_dtype, index);
    if (f->gradient_scale != 1) {
        gradient *= f->gradient_scale;
        store(o->gradients, o->gradient_dtype, index, gradient);
    }
    gradient *= f->sign;
    return f->coupled_decay != 0 ? gradient + f->coupled_decay * weight : gradient;
}

INLINE floats adam_direction(const off_factors *f, const off_operands *o, int64_t index, floats gradient) {
    floats first = load(o->before->first_moments, OFF_FLOAT32, index),
           second = load(o->before->second_moments, OFF_FLOAT32, index);
    first = store_moment(o->first_moments, index, first + f->first_gain * (gradient - first));
    second = store_moment(o->second_moments, index, f->beta2 * second + f->second_gain * gradient * gradient);
    return first / (square_root(second) * f->root_correction + f->eps);
}

INLINE floats sgd_direction(const off_factors *f, const off_operands *o, int64_t index, floats gradient) {
    if (!f->has_momentum)
        return gradient;
    floats buffer = gradient;
    if (!f->starts_momentum)
        buffer = f->momentum * load(o->before->first_moments, OFF_FLOAT32, index) + f->first_gain * gradient;
    buffer = store_moment(o->first_moments, index, buffer);
    return f->nesterov ? gradient + f->momentum * buffer : buffer;
}

INLINE int64_t loop(off_factors f, off_operands o, int64_t index, int64_t end) {
    const off_operands before = o.before ? *o.before : o;
    o.before = &before;
    for (; index + LANES <= end; index += LANES) {
        floats weight = load_weight(&o, index), gradient = load_gradient(&f, &o, index, weight);
        floats direction =
            f.method == OFF_ADAM ? adam_direction(&f, &o, index, gradient) : sgd_direction(&f, &o, index, gradient);
        weight = weight * f.kept_share - f.step_size * direction;
        if (o.weight_dtype != OFF_FLOAT32)
            store(o.masters, OFF_FLOAT32, index, weight);
        store(o.weights, o.weight_dtype, index, weight);
    }
    return index;
}

/* Each dtype of the weights gets a loop of its own, and a second one with no branches for the usual AdamW. */
INLINE int64_t run(off_factors f, off_operands o, off_dtype dtype, int64_t first, int64_t end) {
    o.weight_dtype = dtype;
    if (f.method != OFF_ADAM || o.gradient_dtype != dtype || f.gradient_scale != 1 || f.sign != 1 ||
        f.coupled_decay != 0)
        return loop(f, o, first, end);
    f.method = OFF_ADAM;
    o.gradient_dtype = dtype;
    f.gradient_scale = f.sign = 1;
    f.coupled_decay = 0;
    return loop(f, o, first, end);
}

TARGET int64_t KERNEL(off_factors factors, off_operands operands, int64_t first, int64_t end) {
    switch (operands.weight_dtype) {
    case OFF_BFLOAT16:
        return run(factors, operands, OFF_BFLOAT16, first, end);
    case OFF_FLOAT16:
        return run(factors, operands, OFF_FLOAT16, first, end);
    default:
        return run(factors, operands, OFF_FLOAT32, first, end);
    }
}
