#include "tests/host/accuracy.h"

#include "base/array.h"

#include <math.h>
#include <string.h>

#define COUNT 211 /* leaves a tail for every width */
#define STEPS 4
#define SIZES_16 0x7FFF

/* Bochs 2.7 rounds a tie to float16 away from zero, whatever the instruction asks for. */
#ifndef FLOAT16_TIES_WORK
#define FLOAT16_TIES_WORK 1
#endif

#define ADAM .method = OFF_ADAM, .lr = 0.01, .beta1 = 0.9, .beta2 = 0.95, .eps = 1e-3
#define SGD .method = OFF_SGD, .lr = 0.05

static const struct {
    const char *name;
    off_update_rule rule;
} cases[] = {
    {"Adam", {ADAM, .gradient_scale = 1}},
    {"Adam with decay", {ADAM, .gradient_scale = 1, .weight_decay = 0.1}},
    {"AdamW with a clip", {ADAM, .gradient_scale = 0.3, .weight_decay = 0.1, .decoupled_weight_decay = true}},
    {"Adam that maximizes", {ADAM, .gradient_scale = 1, .weight_decay = 0.1, .maximize = true}},
    {"SGD", {SGD, .gradient_scale = 1}},
    {"SGD with dampening", {SGD, .gradient_scale = 1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1}},
    {"SGD after Nesterov", {SGD, .gradient_scale = 0.125, .momentum = 0.8, .nesterov = true, .maximize = true}},
};

#define CASES (OFF_COUNT(cases) * OFF_DTYPES * OFF_DTYPES)

typedef union values {
    float wide[COUNT + 1]; /* The last one must never change. */
    uint16_t narrow[COUNT + 1];
} values;

typedef struct arrays {
    values weights, gradients, masters, first, second;
} arrays;

static float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static uint32_t random_bits(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

static int fraction_bits(off_dtype dtype) {
    return dtype == OFF_BFLOAT16 ? 7 : dtype == OFF_FLOAT16 ? 10 : 23;
}

/* From the definition, and with no special meaning for the highest exponent. */
static double decode(off_dtype dtype, uint16_t bits) {
    int places = fraction_bits(dtype), bias = dtype == OFF_BFLOAT16 ? 127 : 15;
    int exponent = (bits & SIZES_16) >> places, fraction = bits & ((1 << places) - 1);
    uint64_t unit_bits = (uint64_t)(1023 + (exponent ? exponent : 1) - bias - places) << 52;
    double unit;
    memcpy(&unit, &unit_bits, sizeof unit);
    return (bits >> 15 ? -unit : unit) * (exponent ? fraction + (1 << places) : fraction);
}

static double get(const values *array, off_dtype dtype, int i) {
    return dtype == OFF_FLOAT32 ? array->wide[i] : decode(dtype, array->narrow[i]);
}

/* Sizes from 1/8 up to 2. */
static void fill(values *array, off_dtype dtype, uint64_t *state) {
    for (int i = 0; i <= COUNT; i++) {
        uint32_t bits = random_bits(state);
        if (dtype == OFF_FLOAT32)
            array->wide[i] = as_float(0x3E000000 | (bits & 0x81FFFFFF));
        else
            array->narrow[i] = dtype == OFF_BFLOAT16 ? 0x3E00 | (bits & 0x81FF) : 0x3000 | (bits & 0x8FFF);
    }
}

static off_operands operands_of(arrays *a, size_t number) {
    return (off_operands){COUNT,
                          number / OFF_DTYPES % OFF_DTYPES,
                          number % OFF_DTYPES,
                          &a->weights,
                          &a->gradients,
                          a->masters.wide,
                          a->first.wide,
                          a->second.wide,
                          NULL};
}

typedef struct exact {
    double weight, first, second;
} exact;

static void exact_step(const off_update_rule *r, double gradient, exact *x) {
    gradient *= r->maximize ? -1 : 1;
    if (r->decoupled_weight_decay)
        x->weight *= 1 - r->lr * r->weight_decay;
    else
        gradient += r->weight_decay * x->weight;
    if (r->method == OFF_ADAM) {
        x->first = r->beta1 * x->first + (1 - r->beta1) * gradient;
        x->second = r->beta2 * x->second + (1 - r->beta2) * gradient * gradient;
        double mean = x->first / (1 - pow(r->beta1, (double)r->step));
        gradient = mean / (sqrt(x->second / (1 - pow(r->beta2, (double)r->step))) + r->eps);
    } else if (r->momentum != 0) {
        x->first = r->step == 1 ? gradient : r->momentum * x->first + (1 - r->dampening) * gradient;
        gradient = r->nesterov ? gradient + r->momentum * x->first : x->first;
    }
    x->weight -= r->lr * gradient;
}

static bool is_near(double value, double wanted) {
    return fabs(value - wanted) <= 1e-6;
}

static bool is_rounded(double value, double wanted, off_dtype dtype) {
    return fabs(value - wanted) <= 1e-6 + fabs(wanted) / (2 << fraction_bits(dtype));
}

static bool step_is_right(const off_update_rule *rule, off_operands o, off_variant variant, exact *wanted) {
    const values gradients = *(values *)o.gradients;
    if (off_host_update(rule, &o, variant, 1, NULL) != OFFRT_OK)
        return false;
    for (int i = 0; i < COUNT; i++) {
        double gradient = get(&gradients, o.gradient_dtype, i) * rule->gradient_scale;
        exact_step(rule, gradient, &wanted[i]);
        if (!is_rounded(get(o.weights, o.weight_dtype, i), wanted[i].weight, o.weight_dtype) ||
            !is_rounded(get(o.gradients, o.gradient_dtype, i), gradient, o.gradient_dtype) ||
            !is_near(o.masters[i], o.weight_dtype == OFF_FLOAT32 ? 0 : wanted[i].weight) ||
            !is_near(o.first_moments[i], wanted[i].first) || !is_near(o.second_moments[i], wanted[i].second))
            return false;
    }
    return true;
}

static bool case_is_right(size_t number, off_variant variant) {
    static arrays a;
    static exact wanted[COUNT];
    uint64_t state = number;
    off_update_rule rule = cases[number / OFF_DTYPES / OFF_DTYPES].rule;
    off_operands o = operands_of(&a, number);
    memset(&a, 0, sizeof a);
    fill(&a.weights, o.weight_dtype, &state);
    double beyond = get(&a.weights, o.weight_dtype, COUNT);
    for (int i = 0; i < COUNT; i++)
        wanted[i] = (exact){get(&a.weights, o.weight_dtype, i), 0, 0};
    for (rule.step = 1; rule.step <= STEPS; rule.step++) {
        fill(&a.gradients, o.gradient_dtype, &state);
        if (!step_is_right(&rule, o, variant, wanted))
            return false;
    }
    return get(&a.weights, o.weight_dtype, COUNT) == beyond && a.first.wide[COUNT] == 0;
}

const char *fault_against_float64(off_variant variant) {
    for (size_t number = 0; number < CASES; number++)
        if (!case_is_right(number, variant))
            return cases[number / OFF_DTYPES / OFF_DTYPES].name;
    return NULL;
}

static bool is_nan_16(off_dtype dtype, uint16_t bits) {
    return (bits & SIZES_16) > (SIZES_16 >> fraction_bits(dtype) << fraction_bits(dtype));
}

/* Processors differ in which NaN they give. */
static bool same_bits(const values *a, const values *b, off_dtype dtype) {
    for (int i = 0; i <= COUNT; i++) {
        bool same =
            dtype == OFF_FLOAT32
                ? as_bits(a->wide[i]) == as_bits(b->wide[i]) || (isnan(a->wide[i]) && isnan(b->wide[i]))
                : a->narrow[i] == b->narrow[i] || (is_nan_16(dtype, a->narrow[i]) && is_nan_16(dtype, b->narrow[i]));
        if (!same)
            return false;
    }
    return true;
}

static bool case_agrees(size_t number, off_variant variant, bool arbitrary) {
    static arrays a, b;
    uint64_t state = number;
    off_update_rule rule = cases[number / OFF_DTYPES / OFF_DTYPES].rule;
    off_operands o = operands_of(&a, number), scalar = operands_of(&b, number);
    if (!FLOAT16_TIES_WORK && (o.weight_dtype == OFF_FLOAT16 || o.gradient_dtype == OFF_FLOAT16))
        return true;
    memset(&a, 0, sizeof a);
    fill(&a.weights, o.weight_dtype, &state);
    fill(&a.gradients, o.gradient_dtype, &state);
    for (size_t i = 0; arbitrary && i < sizeof a; i++)
        ((uint8_t *)&a)[i] = (uint8_t)random_bits(&state);
    b = a;
    for (rule.step = 1; rule.step <= STEPS; rule.step++)
        if (off_host_update(&rule, &o, variant, 1, NULL) || off_host_update(&rule, &scalar, OFF_SCALAR, 1, NULL))
            return false;
    return same_bits(&a.weights, &b.weights, o.weight_dtype) &&
           same_bits(&a.gradients, &b.gradients, o.gradient_dtype) && same_bits(&a.masters, &b.masters, OFF_FLOAT32) &&
           same_bits(&a.first, &b.first, OFF_FLOAT32) && same_bits(&a.second, &b.second, OFF_FLOAT32);
}

const char *fault_against_scalar(off_variant variant) {
    for (size_t number = 0; number < CASES; number++)
        if (!case_agrees(number, variant, false) || !case_agrees(number, variant, true))
            return cases[number / OFF_DTYPES / OFF_DTYPES].name;
    return NULL;
}

/* SGD at a rate of -1 turns a weight of 0 into its gradient. */
static bool convert(off_variant variant, off_dtype from, void *source, off_dtype to, void *target, int count) {
    static float masters[SIZES_16];
    memset(masters, 0, sizeof masters);
    memset(target, 0, (size_t)count * (to == OFF_FLOAT32 ? 4 : 2));
    off_update_rule rule = {.method = OFF_SGD, .lr = -1, .gradient_scale = 1, .step = 1};
    return off_host_update(&rule, &(off_operands){count, to, from, target, source, masters, NULL, NULL, NULL}, variant,
                           1, NULL) == OFFRT_OK;
}

static bool rounds_right(off_variant variant, off_dtype dtype, uint16_t sign) {
    static uint16_t narrow[SIZES_16];
    static float wide[SIZES_16];
    int finite = SIZES_16 >> fraction_bits(dtype) << fraction_bits(dtype);
    for (int i = 0; i < SIZES_16; i++)
        narrow[i] = (uint16_t)(sign | i);
    bool right = convert(variant, dtype, narrow, OFF_FLOAT32, wide, SIZES_16);
    for (int i = 0; i < SIZES_16; i++)
        right &= i < finite    ? wide[i] == decode(dtype, narrow[i])
                 : i == finite ? isinf(wide[i]) != 0
                               : isnan(wide[i]) != 0;
    for (int side = -1; side <= 1; side += FLOAT16_TIES_WORK || dtype != OFF_FLOAT16 ? 1 : 2) {
        for (int i = 0; i < finite; i++)
            wide[i] = as_float(as_bits((float)((decode(dtype, sign | i) + decode(dtype, sign | (i + 1))) / 2)) + side);
        right &= convert(variant, OFF_FLOAT32, wide, dtype, narrow, finite);
        for (int i = 0; i < finite; i++)
            right &= narrow[i] == (sign | (i + (side ? side > 0 : i % 2)));
    }
    return right;
}

const char *fault_in_rounding(off_variant variant) {
    if (!rounds_right(variant, OFF_BFLOAT16, 0) || !rounds_right(variant, OFF_BFLOAT16, 0x8000))
        return "bfloat16";
    return rounds_right(variant, OFF_FLOAT16, 0) && rounds_right(variant, OFF_FLOAT16, 0x8000) ? NULL : "float16";
}
