/* Writes a dump that cacheoracle reads. C99 or C++, header only. MIT licence.
 *
 *   cacheoracle_writer w;
 *   cacheoracle_open(&w, "native");
 *   cacheoracle_tokens(&w, ids, count);
 *   cacheoracle_stage(&w, "cold-prefill");
 *   int64_t shape[] = {1, heads, count, dim};        // batch, head, position, dim: the live rows only
 *   int64_t strides[] = {0, dim, heads * dim, 1};    // in elements; this cache is [position][head][dim]
 *   cacheoracle_strided(&w, "layers.0.keys", CACHEORACLE_BF16, 4, shape, strides, 0, keys, keys_bytes);
 *   cacheoracle_state(&w, "layers.0.offset", count);
 *   if (cacheoracle_close(&w)) fprintf(stderr, "%s\n", w.error);
 *
 * Every call returns 0 on success. After an error the later calls do nothing, so checking the last is enough.
 * Elements are copied as bytes and never as numbers. The files appear when the writer is closed without an error.
 */
#ifndef CACHEORACLE_H
#define CACHEORACLE_H

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Room for a stage's table of tensors, at about 100 bytes each. A multiple of 8. */
#ifndef CACHEORACLE_HEADER_BYTES
#define CACHEORACLE_HEADER_BYTES (256 * 1024)
#endif

enum { CACHEORACLE_MOST_AXES = 16, CACHEORACLE_MOST_STAGES = 32, CACHEORACLE_NAME_BYTES = 128 };

typedef enum {
  CACHEORACLE_F64, CACHEORACLE_F32, CACHEORACLE_F16, CACHEORACLE_BF16, CACHEORACLE_F8_E4M3, CACHEORACLE_F8_E5M2,
  CACHEORACLE_I64, CACHEORACLE_I32, CACHEORACLE_I16, CACHEORACLE_I8,
  CACHEORACLE_U64, CACHEORACLE_U32, CACHEORACLE_U16, CACHEORACLE_U8, CACHEORACLE_BOOL
} cacheoracle_dtype;

typedef struct {
  char error[512]; /* empty until a call fails; the other fields are private */
  char folder[2048];
  char stages[CACHEORACLE_MOST_STAGES][CACHEORACLE_NAME_BYTES];
  char run_id[48];
  int stage_count, stage_entries, has_tokens;
  FILE *header, *data, *state; /* the first two write to the two parts of the stage's file */
  uint64_t data_bytes;
} cacheoracle_writer;

static inline int cacheoracle_fail_(cacheoracle_writer *w, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (!w->error[0]) vsnprintf(w->error, sizeof w->error, format, arguments);
  va_end(arguments);
  return -1;
}

static inline int cacheoracle_io_failed_(cacheoracle_writer *w) {
  return cacheoracle_fail_(w, "%.300s cannot be written: %s", w->folder, strerror(errno));
}

typedef struct { char text[2048 + 2 * CACHEORACLE_NAME_BYTES]; } cacheoracle_path_;

static inline void cacheoracle_locate_(cacheoracle_path_ *path, const cacheoracle_writer *w, const char *stem,
                                       const char *extension, int draft) {
  snprintf(path->text, sizeof path->text, "%s/%s%.127s.%s%s", w->folder, draft ? "." : "", stem, extension,
           draft ? ".partial" : "");
}

static inline FILE *cacheoracle_draft_(cacheoracle_writer *w, const char *stem, const char *extension,
                                       const char *mode) {
  cacheoracle_path_ path;
  cacheoracle_locate_(&path, w, stem, extension, 1);
  FILE *file = fopen(path.text, mode);
  if (!file) cacheoracle_io_failed_(w);
  return file;
}

static inline void cacheoracle_finish_(cacheoracle_writer *w, FILE **file) {
  if (!*file) return;
  int failed = ferror(*file);
  if (fclose(*file) || failed) cacheoracle_io_failed_(w);
  *file = NULL;
}

/* Puts a draft in its place, or drops it after an error. */
static inline void cacheoracle_publish_(cacheoracle_writer *w, const char *stem, const char *extension) {
  cacheoracle_path_ draft, target;
  cacheoracle_locate_(&draft, w, stem, extension, 1);
  cacheoracle_locate_(&target, w, stem, extension, 0);
  if (!w->error[0] && rename(draft.text, target.text)) cacheoracle_io_failed_(w);
  if (w->error[0]) remove(draft.text);
}

/* Names go into JSON and into file names as they are, so they must need no escaping. */
static inline int cacheoracle_check_name_(cacheoracle_writer *w, const char *name) {
  size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-");
  if (length && length < CACHEORACLE_NAME_BYTES && !name[length] && name[0] != '.') return 0;
  return cacheoracle_fail_(w, "'%.130s' is no name: use 1 to 127 letters, digits, '_', '-' and inner dots", name);
}

static inline int cacheoracle_check_entry_(cacheoracle_writer *w, const char *name) {
  if (w->error[0] || cacheoracle_check_name_(w, name)) return -1;
  return w->header ? 0 : cacheoracle_fail_(w, "%s belongs to no stage: call cacheoracle_stage first", name);
}

static inline void cacheoracle_end_stage_(cacheoracle_writer *w) {
  if (w->header) {
    fputc('}', w->header);
    long used = ftell(w->header) - 8;
    if (used > CACHEORACLE_HEADER_BYTES) cacheoracle_fail_(w, "too many tensors: raise CACHEORACLE_HEADER_BYTES");
    for (; used < CACHEORACLE_HEADER_BYTES; used++) fputc(' ', w->header);
    fputc('}', w->state);
  }
  cacheoracle_finish_(w, &w->header);
  cacheoracle_finish_(w, &w->data);
}

/* Starts a dump in `folder`, which is made if its parent exists. */
static inline int cacheoracle_open(cacheoracle_writer *w, const char *folder) {
  static unsigned opened;
  const uint16_t one = 1;
  cacheoracle_path_ manifest;
  memset(w, 0, sizeof *w);
  if (!*(const unsigned char *)&one) return cacheoracle_fail_(w, "this writer needs a little-endian machine");
  if (!folder[0] || strlen(folder) >= sizeof w->folder) return cacheoracle_fail_(w, "the path is empty or too long");
  memcpy(w->folder, folder, strlen(folder));
  cacheoracle_locate_(&manifest, w, "manifest", "json", 0);
  if (!access(manifest.text, F_OK)) return cacheoracle_fail_(w, "%.300s holds an oracle: choose another folder", folder);
  if (mkdir(folder, 0777) && errno != EEXIST) return cacheoracle_io_failed_(w);
  snprintf(w->run_id, sizeof w->run_id, "%llx-%x-%x", (unsigned long long)time(NULL), (unsigned)getpid(), opened++);
  if (!(w->state = cacheoracle_draft_(w, "state", "json", "wb"))) return -1;
  fputc('{', w->state);
  return 0;
}

/* Records the prompt that the engine really ran. */
static inline int cacheoracle_tokens(cacheoracle_writer *w, const int32_t *ids, size_t count) {
  FILE *file = w->error[0] ? NULL : cacheoracle_draft_(w, "tokens", "json", "wb");
  if (!file) return -1;
  w->has_tokens = 1;
  fputc('[', file);
  for (size_t at = 0; at < count; at++) fprintf(file, "%s%ld", at ? ", " : "", (long)ids[at]);
  fputs("]\n", file);
  cacheoracle_finish_(w, &file);
  return w->error[0] ? -1 : 0;
}

/* Starts a stage: cold-prefill, verify, cold, warm or reopen. What follows belongs to it. */
static inline int cacheoracle_stage(cacheoracle_writer *w, const char *name) {
  const uint64_t header_bytes = CACHEORACLE_HEADER_BYTES;
  cacheoracle_end_stage_(w);
  if (w->error[0] || cacheoracle_check_name_(w, name)) return -1;
  for (int at = 0; at < w->stage_count; at++)
    if (!strcmp(w->stages[at], name)) return cacheoracle_fail_(w, "the stage %s was started twice", name);
  if (w->stage_count == CACHEORACLE_MOST_STAGES) return cacheoracle_fail_(w, "too many stages");
  memcpy(w->stages[w->stage_count++], name, strlen(name));
  if (!(w->header = cacheoracle_draft_(w, name, "safetensors", "wb"))) return -1;
  if (!(w->data = cacheoracle_draft_(w, name, "safetensors", "r+b"))) return -1;
  if (fseek(w->data, 8 + (long)CACHEORACLE_HEADER_BYTES, SEEK_SET)) return cacheoracle_io_failed_(w);
  fwrite(&header_bytes, 8, 1, w->header);
  fprintf(w->header, "{\"__metadata__\":{\"stage\":\"%s\",\"run_id\":\"%s\"}", name, w->run_id);
  fprintf(w->state, "%s\"%s\": {", w->stage_count > 1 ? ",\n " : "", name);
  w->stage_entries = 0;
  w->data_bytes = 0;
  return 0;
}

/* Writes the tensor whose element [i, j, ...] is element `first + i * strides[0] + j * strides[1] + ...` of `buffer`.
 * Strides may be zero or negative. A view that reaches outside the buffer is an error, and nothing is read.
 * With NULL for strides the tensor is row-major and must fill the buffer. */
static inline int cacheoracle_strided(cacheoracle_writer *w, const char *name, cacheoracle_dtype dtype, int rank,
                                      const int64_t *shape, const int64_t *strides, int64_t first,
                                      const void *buffer, size_t buffer_bytes) {
  static const char *const codes[] = {"F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I64", "I32",
                                      "I16", "I8",  "U64", "U32",  "U16",     "U8",      "BOOL"};
  static const int64_t widths[] = {8, 4, 2, 2, 1, 1, 8, 4, 2, 1, 8, 4, 2, 1, 1};
  const int64_t most = (int64_t)1 << 48;
  int64_t steps[CACHEORACLE_MOST_AXES], index[CACHEORACLE_MOST_AXES] = {0};
  if (cacheoracle_check_entry_(w, name)) return -1;
  if ((unsigned)dtype > CACHEORACLE_BOOL) return cacheoracle_fail_(w, "%s has an unknown dtype", name);
  if (rank < 0 || rank > CACHEORACLE_MOST_AXES) return cacheoracle_fail_(w, "%s has %d axes", name, rank);

  const int64_t width = widths[dtype], held = buffer ? (int64_t)(buffer_bytes / (size_t)width) : 0;
  int64_t count = 1, below = 0, above = 0;
  for (int axis = rank - 1; axis >= 0; axis--) {
    const int64_t size = shape[axis], step = size < 2 ? 0 : strides ? strides[axis] : count;
    if (size < 0 || (size && (count > most / size || step > most / size || step < -most / size)))
      return cacheoracle_fail_(w, "%s has an impossible size or stride on axis %d", name, axis);
    *(step < 0 ? &below : &above) += (step < 0 ? -step : step) * (size - 1);
    steps[axis] = step;
    count *= size;
  }
  if (!strides && (uint64_t)(count * width) != buffer_bytes)
    return cacheoracle_fail_(w, "%s needs %lld bytes, but its buffer has %llu", name, (long long)(count * width),
                             (unsigned long long)buffer_bytes);
  if (count && (first < below || first >= held - above))
    return cacheoracle_fail_(w, "%s reaches outside its buffer of %lld elements: check its shape and strides", name,
                             (long long)held);

  fprintf(w->header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", name, codes[dtype]);
  for (int axis = 0; axis < rank; axis++) fprintf(w->header, "%s%lld", axis ? "," : "", (long long)shape[axis]);
  fprintf(w->header, "],\"data_offsets\":[%llu,", (unsigned long long)w->data_bytes);
  w->data_bytes += (uint64_t)(count * width);
  fprintf(w->header, "%llu]}", (unsigned long long)w->data_bytes);

  int outer = rank; /* the axes from here on lie side by side, and go out in one piece */
  int64_t run = 1;
  while (outer && (shape[outer - 1] == 1 || steps[outer - 1] == run)) run *= shape[--outer];
  for (int64_t done = 0, at = first; done < count; done += run) {
    if (fwrite((const char *)buffer + at * width, (size_t)(run * width), 1, w->data) != 1)
      return cacheoracle_io_failed_(w);
    for (int axis = outer - 1; axis >= 0; axis--) {
      at += steps[axis];
      if (++index[axis] < shape[axis]) break;
      at -= steps[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return 0;
}

/* Writes a row-major tensor that fills its buffer. */
static inline int cacheoracle_tensor(cacheoracle_writer *w, const char *name, cacheoracle_dtype dtype, int rank,
                                     const int64_t *shape, const void *buffer, size_t buffer_bytes) {
  return cacheoracle_strided(w, name, dtype, rank, shape, NULL, 0, buffer, buffer_bytes);
}

/* Records an offset or a cursor, such as "layers.3.offset". Plain "offset" stands for every layer. */
static inline int cacheoracle_state(cacheoracle_writer *w, const char *name, int64_t value) {
  if (cacheoracle_check_entry_(w, name)) return -1;
  fprintf(w->state, "%s\"%s\": %lld", w->stage_entries++ ? ", " : "", name, (long long)value);
  return 0;
}

/* Records a flag, such as "layers.3.rotated". */
static inline int cacheoracle_flag(cacheoracle_writer *w, const char *name, int value) {
  if (cacheoracle_check_entry_(w, name)) return -1;
  fprintf(w->state, "%s\"%s\": %s", w->stage_entries++ ? ", " : "", name, value ? "true" : "false");
  return 0;
}

/* Puts the files in place, or after any error removes the drafts. Call it once for every open. */
static inline int cacheoracle_close(cacheoracle_writer *w) {
  cacheoracle_path_ old_tokens;
  if (!w->state) return cacheoracle_fail_(w, "the writer is not open");
  cacheoracle_end_stage_(w);
  fputs("}\n", w->state);
  cacheoracle_finish_(w, &w->state);
  if (!w->stage_count) cacheoracle_fail_(w, "no stage was written");
  cacheoracle_locate_(&old_tokens, w, "tokens", "json", 0);
  if (w->has_tokens) cacheoracle_publish_(w, "tokens", "json");
  else if (!w->error[0]) remove(old_tokens.text);
  cacheoracle_publish_(w, "state", "json");
  for (int at = 0; at < w->stage_count; at++) cacheoracle_publish_(w, w->stages[at], "safetensors");
  return w->error[0] ? -1 : 0;
}

#endif
