/* Numbers for what storages hold. Two that have the same number hold the same bits. A number lasts as long as its
 * storage's mark, so any write ends it. These functions need no GIL. */
#ifndef OFF_BINDING_NUMBERS_H
#define OFF_BINDING_NUMBERS_H

#include "runtime/binding/storage.h"

typedef uint64_t off_number; /* 0 is none */

off_number off_number_of(const off_storage *storage);
/* Of a marked storage. If memory runs out it has none. */
void off_set_number(const off_storage *storage, off_number number);
/* The first of 2^32 numbers that are not in use. */
off_number off_new_numbers(void);

#endif
