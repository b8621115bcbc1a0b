#include "runtime/devices/disk_tier.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* Each direction has its own workers, so neither can starve the other. */
typedef struct lane {
    off_disk_job *first, *last; /* jobs with unclaimed chunks */
    pthread_cond_t has_work;
} lane;

typedef struct worker {
    off_disk *disk;
    int index;
    pthread_t thread;
} worker;

struct off_disk {
    off_spill *spill;
    off_chunk_mover move;
    worker workers[OFF_DISK_WORKERS];
    int worker_count;

    pthread_mutex_t lock; /* for what follows, and for every submitted job */
    lane lanes[OFF_DIRECTIONS];
    pthread_cond_t job_settled;
    bool closing;
};

/* What one worker moves at a time, in the order of the file. */
typedef struct run {
    off_disk_job *jobs[OFF_DISK_RUN_JOBS];
    off_chunk chunks[OFF_DISK_RUN_JOBS];
    int count;
} run;

int64_t off_disk_pad(char *buffer, int64_t size_bytes) {
    int64_t padded_bytes = off_round_up(size_bytes, OFF_HOME_ALIGN);
    memset(buffer + size_bytes, 0, padded_bytes - size_bytes);
    return padded_bytes;
}

static bool is_in_spill(const off_disk_job *job) {
    return job->copy.home.tier == OFF_TIER_DISK && !job->copy.home.origin;
}

/* Takes the next chunk of the lane's first job, or all that is left of one that has failed. */
static off_chunk claim(const worker *self, lane *queue) {
    off_disk_job *job = queue->first;
    int64_t left_bytes = job->copy.size_bytes - job->claimed_bytes;
    off_chunk chunk = {
        .spill = self->disk->spill,
        .worker = self->index,
        .context = job->context,
        .direction = job->copy.direction,
        .block = (char *)job->copy.block + job->claimed_bytes,
        .file_offset = job->copy.home.file_offset + job->claimed_bytes,
        .pageable = job->copy.home.tier == OFF_TIER_DISK ? NULL : job->copy.home.address + job->claimed_bytes,
        .origin = job->copy.home.origin,
        .size_bytes = job->error.status == OFFRT_OK ? off_min(left_bytes, OFF_DISK_CHUNK_BYTES) : left_bytes,
    };
    if (job->claimed_bytes == 0 && job->copy.span_ns)
        job->began_ns = off_now_ns();
    job->claimed_bytes += chunk.size_bytes;
    if (job->claimed_bytes == job->copy.size_bytes)
        queue->first = job->next;
    return chunk;
}

/* Where a waiting job would go in a run, or -1. Backward fetches in the reverse order of the stores, hence both ends.
 */
static int place_in_run(const run *taken, const off_disk_job *job) {
    const off_chunk *first = &taken->chunks[0], *last = &taken->chunks[taken->count - 1];
    int64_t end = last->file_offset + off_round_up(last->size_bytes, OFF_HOME_ALIGN);
    int64_t offset = job->copy.home.file_offset, home_bytes = off_round_up(job->copy.size_bytes, OFF_HOME_ALIGN);
    if (taken->count == OFF_DISK_RUN_JOBS || !is_in_spill(job) || !is_in_spill(taken->jobs[0]) ||
        job->context != first->context || end - first->file_offset + home_bytes > OFF_DISK_RUN_BYTES)
        return -1;
    return offset == end ? taken->count : offset + home_bytes == first->file_offset ? 0 : -1;
}

static void add_to_run(const worker *self, lane *queue, run *taken, int place) {
    for (int i = taken->count++; i > place; i--) {
        taken->jobs[i] = taken->jobs[i - 1];
        taken->chunks[i] = taken->chunks[i - 1];
    }
    taken->jobs[place] = queue->first;
    taken->chunks[place] = claim(self, queue);
}

static void note_failure(off_disk *disk, off_disk_job *job, const offrt_error *error) {
    pthread_mutex_lock(&disk->lock);
    if (job->error.status == OFFRT_OK)
        job->error = *error;
    pthread_mutex_unlock(&disk->lock);
}

static void move_run(off_disk *disk, const run *taken) {
    offrt_error error;
    offrt_status status = disk->move(taken->chunks, taken->count, &error);
    bool retry = status == OFFRT_IO && taken->count > 1;
    for (int i = 0; status != OFFRT_OK && i < taken->count; i++)
        if (!retry || disk->move(&taken->chunks[i], 1, &error) != OFFRT_OK)
            note_failure(disk, taken->jobs[i], &error);
}

/* Returns how many jobs have ended. */
static int settle(const run *taken) {
    int ended = 0;
    for (int i = 0; i < taken->count; i++) {
        off_disk_job *job = taken->jobs[i];
        job->settled_bytes += taken->chunks[i].size_bytes;
        ended += job->settled_bytes == job->copy.size_bytes;
        if (job->copy.span_ns)
            job->ended_ns = off_now_ns();
    }
    return ended;
}

/* Called and returns with the lock held. */
static void serve(const worker *self, lane *queue) {
    off_disk *disk = self->disk;
    bool given_up = queue->first->error.status != OFFRT_OK;
    run taken = {.count = 0};
    for (int place = 0; place >= 0; place = queue->first && !given_up ? place_in_run(&taken, queue->first) : -1)
        add_to_run(self, queue, &taken, place);
    /* Workers wake one another in turn, so a small copy costs one wake-up. */
    if (queue->first)
        pthread_cond_signal(&queue->has_work);
    if (!given_up) {
        pthread_mutex_unlock(&disk->lock);
        move_run(disk, &taken);
        pthread_mutex_lock(&disk->lock);
    }
    int ended = settle(&taken);
    if (ended == 0)
        return;
    pthread_mutex_unlock(&disk->lock);
    pthread_cond_broadcast(&disk->job_settled);
    for (int i = 0; i < ended && taken.chunks[0].direction == OFF_OUT; i++)
        off_spill_end_store(disk->spill);
    pthread_mutex_lock(&disk->lock);
}

static void *work(void *argument) {
    const worker *self = argument;
    off_disk *disk = self->disk;
    off_direction direction = self->index / OFF_DISK_DEPTH;
    lane *queue = &disk->lanes[direction];
    pthread_setname_np(pthread_self(), direction == OFF_OUT ? "offplan-store" : "offplan-fetch");
    pthread_mutex_lock(&disk->lock);
    while (queue->first || !disk->closing) {
        if (queue->first)
            serve(self, queue);
        else
            pthread_cond_wait(&queue->has_work, &disk->lock);
    }
    pthread_mutex_unlock(&disk->lock);
    return NULL;
}

offrt_status off_disk_start(off_disk *disk, offrt_error *err) {
    sigset_t all, before; /* threads inherit the mask, and the script's signals are for its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (disk->worker_count < OFF_DISK_WORKERS && !error) {
        worker *next = &disk->workers[disk->worker_count];
        *next = (worker){.disk = disk, .index = disk->worker_count};
        error = pthread_create(&next->thread, NULL, work, next);
        disk->worker_count += !error;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return off_fail(err, OFFRT_NO_MEMORY, "cannot start a thread for disk transfers: %s; raise ulimit -u",
                        strerror(error));
    return OFFRT_OK;
}

offrt_status off_disk_open(const char *folder, off_chunk_mover move, off_disk **out, offrt_error *err) {
    off_spill *spill;
    OFF_TRY(off_spill_open(folder, &spill, err));
    off_disk *disk = calloc(1, sizeof *disk);
    if (!disk) {
        off_spill_close(spill);
        return off_no_memory(err);
    }
    disk->spill = spill;
    disk->move = move;
    pthread_mutex_init(&disk->lock, NULL);
    pthread_cond_init(&disk->job_settled, NULL);
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        pthread_cond_init(&disk->lanes[way].has_work, NULL);
    *out = disk;
    return OFFRT_OK;
}

void off_disk_close(off_disk *disk) {
    pthread_mutex_lock(&disk->lock);
    disk->closing = true;
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        pthread_cond_broadcast(&disk->lanes[way].has_work);
    pthread_mutex_unlock(&disk->lock);
    for (int i = 0; i < disk->worker_count; i++)
        pthread_join(disk->workers[i].thread, NULL);
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        pthread_cond_destroy(&disk->lanes[way].has_work);
    pthread_cond_destroy(&disk->job_settled);
    pthread_mutex_destroy(&disk->lock);
    off_spill_close(disk->spill);
    free(disk);
}

off_spill *off_disk_spill(const off_disk *disk) {
    return disk->spill;
}

offrt_status off_disk_grow(off_disk *disk, int64_t size_bytes, off_region *out, offrt_error *err) {
    OFF_TRY(off_disk_start(disk, err));
    return off_spill_grow(disk->spill, size_bytes, out, err);
}

void off_disk_submit(off_disk *disk, off_disk_job *job) {
    job->next = NULL;
    job->claimed_bytes = job->settled_bytes = job->began_ns = job->ended_ns = 0;
    job->error.status = OFFRT_OK;
    if (job->copy.size_bytes == 0)
        return;
    if (job->copy.direction == OFF_OUT)
        off_spill_begin_store(disk->spill);
    lane *queue = &disk->lanes[job->copy.direction];
    pthread_mutex_lock(&disk->lock);
    *(queue->first ? &queue->last->next : &queue->first) = job;
    queue->last = job;
    pthread_mutex_unlock(&disk->lock);
    pthread_cond_signal(&queue->has_work);
}

bool off_disk_ended(off_disk *disk, const off_disk_job *job) {
    pthread_mutex_lock(&disk->lock);
    bool ended = job->settled_bytes == job->copy.size_bytes;
    pthread_mutex_unlock(&disk->lock);
    return ended;
}

offrt_status off_disk_wait(off_disk *disk, off_disk_job *job, offrt_error *err) {
    pthread_mutex_lock(&disk->lock);
    while (job->settled_bytes < job->copy.size_bytes)
        pthread_cond_wait(&disk->job_settled, &disk->lock);
    pthread_mutex_unlock(&disk->lock);
    if (job->copy.span_ns && job->ended_ns) {
        job->copy.span_ns[0] = job->began_ns;
        job->copy.span_ns[1] = job->ended_ns;
    }
    if (job->error.status != OFFRT_OK && err)
        *err = job->error;
    return job->error.status;
}
