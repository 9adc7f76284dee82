/* kernelgen's KV memory: a pool that owns pages, and a sequence cache that gives them meaning.
 *
 * The rules at the top of kernelgen.h hold. A call that fails changes no page and no sequence. A pool works on one
 * stream at a time: a call that names another than the last first waits for the device. A forked child is refused its
 * parent's pools and caches, and may only destroy them. */
#ifndef KERNELGEN_KV_H
#define KERNELGEN_KV_H

#include "kernelgen/kernelgen.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Layers. */

enum {
  KERNELGEN_KV_PAGED = 0,     /* a page holds page_size tokens */
  KERNELGEN_KV_RECURRENT = 1, /* a page is one state slot, which holds a whole sequence */
  KERNELGEN_KV_SHARED = 2     /* it reads the cache of the layer `source`, and has no slot_mapping */
};

typedef struct kernelgen_kv_format {
  const char* name; /* such as "k_cache" */
  kernelgen_dtype dtype;
  int32_t ndim;         /* 1 to 3 */
  const int64_t* shape; /* of one page, such as {page_size, num_kv_heads, head_dim} */
} kernelgen_kv_format;

/* Give `op`, with or without `indexer`; or the fields between them; or KERNELGEN_KV_SHARED and `source`. */
typedef struct kernelgen_kv_layer {
  size_t struct_size;
  const kernelgen_operator* op; /* the one that reads the layer's cache; its spec gives the rest */
  const kernelgen_kv_format* tensors;
  size_t tensor_count;
  int32_t kind;
  int64_t window;                    /* a paged layer's sliding_window; 0 for none */
  const kernelgen_operator* indexer; /* a sparse layer's dsa_index, whose index_cache the layer then holds too */
  int64_t source;                    /* an earlier paged layer */
} kernelgen_kv_layer;

/* A pool. Layers of the same kind and window form a group, and a page number means that page in each of them. Groups
 * are numbered from 0 in the order of their first layers. */

typedef struct kernelgen_kv_pool kernelgen_kv_pool;

typedef struct kernelgen_kv_pool_options {
  size_t struct_size;
  kernelgen_device device;
  const kernelgen_kv_layer* layers;
  size_t layer_count;
  int64_t page_size;    /* in tokens */
  int64_t budget_bytes; /* the most memory that all groups together may map */
} kernelgen_kv_pool_options;

/* Reserves addresses for the whole budget, maps memory for one page of each group, and puts scratch memory behind the
 * rest. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_create(kernelgen_context* context,
                                                        const kernelgen_kv_pool_options* options,
                                                        kernelgen_kv_pool** pool);

/* Its caches go on working until they are destroyed. Destroying either waits for the device before it frees memory.
 * While a blocking stream is being captured, that is put off until a later call on any pool of the device. */
KERNELGEN_API void kernelgen_kv_pool_destroy(kernelgen_kv_pool* pool);

/* Also puts it off while `stream` is being captured: CUDA tells of a non-blocking stream only if it is named. */
KERNELGEN_API void kernelgen_kv_pool_destroy_on(kernelgen_kv_pool* pool, void* stream);
KERNELGEN_API void kernelgen_kv_pool_destroy_on_streams(kernelgen_kv_pool* pool, void* const* streams, size_t count);

/* Whether this thread's last failure was a full device, which freeing other memory may cure, and not a spent budget. */
KERNELGEN_API int kernelgen_kv_device_was_full(void);

/* A layer's tensor, for kernelgen_launch. It belongs to the pool and never changes. Its first dimension counts every
 * page that the budget could hold; those that are not allocated can be touched, but keep nothing. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_tensor(kernelgen_kv_pool* pool, int32_t layer, const char* name,
                                                        const kernelgen_tensor** tensor);

KERNELGEN_API kernelgen_status kernelgen_kv_pool_group(kernelgen_kv_pool* pool, int32_t layer, int32_t* group);

/* Writes the numbers of `count` pages, which are not cleared and have one reference each. If it must grow the pool, it
 * waits for `stream`, and is refused while that is being captured. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_allocate(kernelgen_kv_pool* pool, int32_t group, int32_t* pages,
                                                          size_t count, void* stream);

/* These add and drop a reference to each page. A page with none is free. Dropping a cache's reference is refused. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_share(kernelgen_kv_pool* pool, int32_t group, const int32_t* pages,
                                                       size_t count);
KERNELGEN_API kernelgen_status kernelgen_kv_pool_release(kernelgen_kv_pool* pool, int32_t group, const int32_t* pages,
                                                         size_t count);

/* Queues copies of page from[i] to page to[i], in order, for all layers of the group. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_copy(kernelgen_kv_pool* pool, int32_t group, const int32_t* from,
                                                      const int32_t* to, size_t count, void* stream);

/* Orders what is queued on `stream` from now on after the pool's earlier work. Allocating, copying and beginning a step
 * do so themselves; call it before you launch on the pool's tensors on a stream other than theirs. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_use_stream(kernelgen_kv_pool* pool, void* stream);

/* Says that another library now holds a tensor of the pool, and may use it on any stream. From then on a growth waits
 * for the whole device. A forked child may call this too. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_note_export(kernelgen_kv_pool* pool);

/* Gives the memory that no used page touches back to the device. It waits for the device if there is any, and is
 * refused while `stream` is being captured. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_trim(kernelgen_kv_pool* pool, void* stream);

/* Forgets all cached prefixes, as a change of the model's weights requires. Remove the sequences first, since they
 * would cache their pages again. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_evict(kernelgen_kv_pool* pool);

typedef struct kernelgen_kv_usage {
  size_t struct_size;
  int64_t used_pages;   /* held by a sequence or by the caller */
  int64_t shared_pages; /* used pages that have more than one reference */
  int64_t mapped_pages; /* used, evictable, or free without a growth */
  int64_t used_bytes;
  int64_t mapped_bytes;
  int64_t growths;
  /* The room left in the budget, without evicting. Groups compete for it, so among several it is an upper bound. */
  int64_t free_pages;
  int64_t evictable_pages; /* held only as cached prefixes */
  /* Of the whole pool: the tokens of all prompts that were looked up, and those that were found. */
  int64_t queried_tokens;
  int64_t hit_tokens;
} kernelgen_kv_usage;

enum { KERNELGEN_KV_ALL_GROUPS = -1 };

/* Set usage->struct_size first. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_usage(kernelgen_kv_pool* pool, int32_t group,
                                                       kernelgen_kv_usage* usage);

/* A sequence cache. It numbers its sequences, and never uses a number again. */

typedef struct kernelgen_kv_cache kernelgen_kv_cache;

enum {
  /* Recurrent layers are given the step's write_indices, so that no step has to copy a state. */
  KERNELGEN_KV_CACHE_WRITE_INDICES = 1
};

typedef struct kernelgen_kv_cache_options {
  size_t struct_size;
  int64_t max_sequences;      /* held at one time */
  int64_t max_length;         /* of one sequence */
  int64_t max_step_tokens;    /* new tokens in one step */
  int64_t max_step_sequences; /* in one step; 0: max_sequences */
  int64_t rewind_margin;      /* window layers can always go back this many tokens from the greatest length reached */
  int64_t max_draft_tokens;   /* up to 64: of one tree, and with recurrent layers of one sequence in a step of drafts */
  uint64_t flags;
} kernelgen_kv_cache_options;

/* Prepares the operators that steps launch: {"op": "kv_copy_pages", "page_bytes": 64}, and for trees {"op": "kv_pack"}.
 */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_create(kernelgen_kv_pool* pool,
                                                         const kernelgen_kv_cache_options* options,
                                                         kernelgen_kv_cache** cache);

/* These give its pages back to the pool at once, and free its tables as a pool's memory is freed. */
KERNELGEN_API void kernelgen_kv_cache_destroy(kernelgen_kv_cache* cache);
KERNELGEN_API void kernelgen_kv_cache_destroy_on(kernelgen_kv_cache* cache, void* stream);
KERNELGEN_API void kernelgen_kv_cache_destroy_on_streams(kernelgen_kv_cache* cache, void* const* streams, size_t count);

/* Adds an empty sequence. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_add(kernelgen_kv_cache* cache, int64_t* sequence);

typedef struct kernelgen_kv_prompt {
  size_t struct_size;
  const int32_t* token_ids;
  size_t token_count;
  /* Any bytes for what else decides the keys, or who may share them: an adapter, an image, a tenant. */
  const void* salt;
  size_t salt_bytes;
} kernelgen_kv_prompt;

/* Adds a sequence that starts with the longest cached prefix of the prompt, among those of the same salt. Its length
 * tells how long that is; the last token is always left to compute. Its steps must go on with the prompt's tokens. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_add_prompt(kernelgen_kv_cache* cache,
                                                             const kernelgen_kv_prompt* prompt, int64_t* sequence);

/* Gives the ids of the tokens from `start` on, such as generated ones. Only tokens with ids are cached, so give them
 * before their step or right after it. Refused if it would leave a gap, or change the id of a computed token.
 *
 * Ids are forgotten after one that changes, and from the first draft that a commit rejects. They are forgotten past the
 * length after a rewind, in a fork's child, and when a step with KERNELGEN_KV_STEP_DRAFTS or a tree is abandoned. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_set_tokens(kernelgen_kv_cache* cache, int64_t sequence, int64_t start,
                                                             const int32_t* token_ids, size_t count);

/* Its tokens, without those of a step that is still open. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_length(kernelgen_kv_cache* cache, int64_t sequence, int64_t* length);

/* The next four are refused while a step is open. */

/* The child shares all of the parent's pages and state. A step copies what it would otherwise overwrite. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_fork(kernelgen_kv_cache* cache, int64_t parent, int64_t* child);

/* Keeps the first `length` tokens. Refused if a window or a recurrent state no longer holds what the next token would
 * need; 0 always works. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_rewind(kernelgen_kv_cache* cache, int64_t sequence, int64_t length);

/* The pages of tokens with ids stay cached until their memory is needed. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_remove(kernelgen_kv_cache* cache, int64_t sequence);
KERNELGEN_API kernelgen_status kernelgen_kv_cache_clear(kernelgen_kv_cache* cache);

/* Offload. Saved bytes hold a sequence's pages, state, salt and token ids, and can be restored into any pool of the
 * same layers and page size. The memory is the host's, and may have any alignment. If it is pinned, the copies do not
 * block the host. Saving and restoring are refused while a step is open or `stream` is being captured. The first of
 * them prepares {"op": "kv_pack"}. */

KERNELGEN_API kernelgen_status kernelgen_kv_cache_saved_size(kernelgen_kv_cache* cache, int64_t sequence,
                                                             size_t* bytes);

/* Queues the writing of the first kernelgen_kv_cache_saved_size bytes at `to`. The sequence may be changed or removed
 * at once, but wait for the stream before you read or free the memory. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_save(kernelgen_kv_cache* cache, int64_t sequence, void* to,
                                                       size_t capacity, void* stream);

/* Checks the bytes on the host, takes pages, queues their copies, and gives a new sequence. Keep the bytes until the
 * stream has passed the copies. It waits for this cache's save of them, but not for another's. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_restore(kernelgen_kv_cache* cache, const void* saved, size_t bytes,
                                                          void* stream, int64_t* sequence);

/* Steps: begin one, queue the layers, then commit or abandon it. Neither waits for the layers. */

typedef struct kernelgen_kv_extension {
  int64_t sequence;
  int64_t new_tokens; /* may be 0 */
} kernelgen_kv_extension;

enum {
  /* Recurrent layers update each state where it is, not in a copy. That saves the copy and its slot, but abandoning the
   * step then loses the states of the sequences that it extended: they can only be removed or rewound to 0. */
  KERNELGEN_KV_STEP_STATE_IN_PLACE = 1,
  /* Recurrent layers keep the state after every token, so that any number of them can be kept. They must be run by a
   * speculative operator. Other layers need no flag. */
  KERNELGEN_KV_STEP_DRAFTS = 2
};

typedef struct kernelgen_kv_step {
  size_t struct_size;
  const kernelgen_kv_extension* extensions; /* in the order of the batch; each sequence at most once */
  size_t extension_count;
  void* stream;
  /* The sizes that the step's tensors are to have, such as those of a captured graph; 0: the step's own. */
  int64_t padded_tokens;
  int64_t padded_sequences;
  uint64_t flags;
  /* NULL, or for each new token of the step its parent among its sequence's new tokens: an earlier one, or -1. */
  const int32_t* parents;
} kernelgen_kv_step;

/* Sets *fits to whether the step is within the cache's step limits and the pool's budget, once cached pages are
 * evicted. It changes nothing, and ignores the padded sizes. Refused while a step is open. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_fits(kernelgen_kv_cache* cache, const kernelgen_kv_step* step,
                                                       int* fits);

/* Takes the pages that the step needs, and queues one upload that brings the step's tensors up to date. Refused during
 * stream capture: capture only the layers, and begin a step before each replay. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_begin(kernelgen_kv_cache* cache, const kernelgen_kv_step* step);
KERNELGEN_API kernelgen_status kernelgen_kv_cache_commit(kernelgen_kv_cache* cache);
KERNELGEN_API kernelgen_status kernelgen_kv_cache_abandon(kernelgen_kv_cache* cache);

typedef struct kernelgen_kv_kept {
  int64_t sequence;
  int64_t count;
  const int32_t* tokens; /* a branch of its tree, from the root; NULL: the first `count` of its new tokens */
} kernelgen_kv_kept;

/* Commits the step, but the sequences named keep only some of their new tokens. Moving a branch's keys into place is
 * queued on `stream`. If it is refused, the step stays open. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_commit_kept(kernelgen_kv_cache* cache, const kernelgen_kv_kept* kept,
                                                              size_t count, void* stream);

/* A tensor of a layer, for kernelgen_launch: one of the pool's, or one of the step's.
 *
 *   any layer   cu_seqlens (also as cu_seqlens_q), seq_lens, positions
 *   paged       slot_mapping, block_table; tree_mask, with max_draft_tokens and no recurrent layer
 *   recurrent   state_indices, has_state; write_indices, with its flag; checkpoint_indices, with checkpoint_tokens;
 *               draft_indices and num_accepted, with max_draft_tokens
 *
 * It belongs to the cache, and its address and strides never change. Each begin sets the first dimension of a step's
 * tensor to that step's size; until then it is the maximum. Past the step's own size lies padding, up to the maximum.
 */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_tensor(kernelgen_kv_cache* cache, int32_t layer, const char* name,
                                                         const kernelgen_tensor** tensor);

/* Checked launches. A view says which pool, layer and step a tensor belongs to. It lasts as long as the tensor. */

typedef struct kernelgen_kv_view kernelgen_kv_view;

typedef void (*kernelgen_kv_view_callback)(void* user_data, const char* name, const kernelgen_tensor* tensor,
                                           const kernelgen_kv_view* view);

/* These call `each` for every tensor of the layer: those of the pool, and those of the step. */
KERNELGEN_API kernelgen_status kernelgen_kv_pool_views(kernelgen_kv_pool* pool, int32_t layer,
                                                       kernelgen_kv_view_callback each, void* user_data);
KERNELGEN_API kernelgen_status kernelgen_kv_cache_views(kernelgen_kv_cache* cache, int32_t layer,
                                                        kernelgen_kv_view_callback each, void* user_data);

/* Calls `each` for those of the layer's tensors, the pool's and the step's, that `op` takes. The names are the
 * operator's, and last as long as it does. */
KERNELGEN_API kernelgen_status kernelgen_kv_cache_arguments(kernelgen_kv_cache* cache, int32_t layer,
                                                            const kernelgen_operator* op,
                                                            kernelgen_kv_view_callback each, void* user_data);

/* kernelgen_launch_with, where views[i] is the view of call->arguments[i], or NULL. It refuses tensors that do not
 * belong together or do not fit the operator, and orders the call's stream after the pool's work. */
KERNELGEN_API kernelgen_status kernelgen_kv_launch(kernelgen_operator* op, const kernelgen_call* call,
                                                   const kernelgen_kv_view* const* views,
                                                   const kernelgen_launch_hooks* hooks);

#ifdef __cplusplus
}
#endif

#endif
