#include "runtime/devices/cuda_stamps.h"

#include "base/numbers.h"

#include <stdlib.h>

/* The driver gives spans as floats, which resolve a tenth of a microsecond up to here. */
#define LONGEST_EXACT_MS 1000.0F

static void hold_marks(off_stamps *stamps, off_stamp *holder, const off_stamp *source) {
    for (int i = 0; i < OFF_POINT_MARKS; i++)
        off_hold_mark(stamps->marks, &holder->point.marks[i], source->point.marks[i]);
    off_hold_mark(stamps->marks, &holder->toward, source->toward);
}

void off_stamps_add(off_stamps *stamps, off_stamp stamp) {
    if (stamp.point.marks[0] && stamps->unread.count < OFF_MAX_STAMPS &&
        OFF_PUSH(stamps->unread, (off_stamp){.when_ns = stamp.when_ns, .share = stamp.share}))
        hold_marks(stamps, &stamps->unread.items[stamps->unread.count - 1], &stamp);
}

void off_stamps_forget(off_stamps *stamps, const void *memory, size_t size_bytes) {
    size_t kept = 0;
    for (size_t i = 0; i < stamps->unread.count; i++) {
        off_stamp *stamp = &stamps->unread.items[i];
        if ((uintptr_t)stamp->when_ns - (uintptr_t)memory < size_bytes)
            hold_marks(stamps, stamp, &(off_stamp){0});
        else
            stamps->unread.items[kept++] = *stamp;
    }
    stamps->unread.count = kept;
}

/* An event on an idle stream completes at once, and polling sees that sooner than a wait would. */
static offrt_status set_anchor(off_stamps *stamps, off_mark **anchor) {
    const off_cuda *cuda = stamps->marks->cuda;
    OFF_TRY(off_cuda_ensure_stream(cuda, &stamps->idle, NULL));
    OFF_TRY(off_order_mark_after(stamps->marks, anchor, stamps->idle, NULL));
    CUresult result;
    do
        result = cuda->call_cuEventQuery((*anchor)->event);
    while (result == CUDA_ERROR_NOT_READY);
    (*anchor)->at_ns = off_now_ns();
    return off_cuda_check(cuda, result, "cuEventQuery", NULL);
}

/* 0 for no mark. One that is far from the mark whose time is `known` takes its place. */
static int64_t time_of(const off_cuda *cuda, off_mark *mark, const off_mark **known) {
    float ms = 0;
    if (mark && !mark->at_ns && cuda->call_cuEventElapsedTime(&ms, mark->event, (*known)->event) == CUDA_SUCCESS) {
        mark->at_ns = (*known)->at_ns - (int64_t)(ms * 1e6);
        if (ms > LONGEST_EXACT_MS || ms < -LONGEST_EXACT_MS)
            *known = mark;
    }
    return mark ? mark->at_ns : 0;
}

/* A point's other marks matter only if they are near its first, and may be from long before. */
static void fill_in(const off_cuda *cuda, const off_stamp *stamp, const off_mark **known) {
    int64_t toward_ns = time_of(cuda, stamp->toward, known), at_ns = time_of(cuda, stamp->point.marks[0], known);
    for (int i = 1; i < OFF_POINT_MARKS; i++)
        if (stamp->point.marks[i])
            at_ns = off_max(at_ns, time_of(cuda, stamp->point.marks[i], &(const off_mark *){*known}));
    if (stamp->point.marks[0]->at_ns && (toward_ns || !stamp->toward))
        *stamp->when_ns = at_ns + (int64_t)(stamp->share * (double)off_max(toward_ns - at_ns, 0));
}

/* Its time is forgotten, since times from different anchors do not fit together exactly. */
static void await(const off_cuda *cuda, off_mark *mark) {
    if (!mark)
        return;
    mark->at_ns = 0;
    if (cuda->call_cuEventQuery(mark->event) == CUDA_ERROR_NOT_READY)
        OFF_CUDA(cuda, NULL, cuEventSynchronize, mark->event);
}

void off_stamps_read(off_stamps *stamps) {
    const off_cuda *cuda = stamps->marks->cuda;
    for (size_t s = stamps->unread.count; s-- > 0;) {
        await(cuda, stamps->unread.items[s].toward);
        for (int i = 0; i < OFF_POINT_MARKS; i++)
            await(cuda, stamps->unread.items[s].point.marks[i]);
    }
    off_mark *anchor = NULL;
    if (stamps->unread.count > 0 && set_anchor(stamps, &anchor) == OFFRT_OK) {
        const off_mark *known = anchor;
        for (size_t s = stamps->unread.count; s-- > 0;)
            fill_in(cuda, &stamps->unread.items[s], &known);
    }
    off_hold_mark(stamps->marks, &anchor, NULL);
}

void off_stamps_free(off_stamps *stamps) {
    off_stamps_forget(stamps, NULL, SIZE_MAX);
    off_cuda_destroy_stream(stamps->marks->cuda, stamps->idle);
    free(stamps->unread.items);
}
