// llama.cpp's encoder behind plain arguments, since the layout of its structs changes too often
// for ctypes. Its own programs either tokenize the text or put a server in between.

#include <string.h>

#include "llama.h"

struct llama_context *open_encoder(const char *file, int threads, int tokens, int texts,
                                   bool mean, bool flash_attention) {
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(file, llama_model_default_params());
    if (!model) return NULL;
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = tokens;
    settings.n_seq_max = texts;
    settings.n_threads = settings.n_threads_batch = threads;
    settings.embeddings = settings.kv_unified = true;
    settings.pooling_type = mean ? LLAMA_POOLING_TYPE_MEAN : LLAMA_POOLING_TYPE_CLS;
    settings.flash_attn_type =
        flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return llama_init_from_model(model, settings);
}

void close_encoder(struct llama_context *context) {
    const struct llama_model *model = llama_get_model(context);
    llama_free(context);
    llama_model_free((struct llama_model *)model);
}

int width(struct llama_context *context) { return llama_model_n_embd(llama_get_model(context)); }

// `tokens` holds the texts end to end. Returns 0, or llama.cpp's error.
int encode(struct llama_context *context, const int *tokens, const int *lengths, int texts,
           float *vectors) {
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (int text = 0; text < texts; text++) {
        for (llama_pos position = 0; position < lengths[text]; position++) {
            int index = llama_batch_ext_add_token(batch, text, *tokens++);
            llama_batch_ext_set_pos(batch, index, &position);
            llama_batch_ext_set_output_embd(batch, index, true);
        }
    }
    int error = llama_process(context, LLAMA_PROCESS_TYPE_ENCODE, batch);
    llama_batch_ext_free(batch);
    size_t floats = width(context);
    for (int text = 0; text < texts && !error; text++) {
        memcpy(vectors + text * floats, llama_get_embeddings_seq(context, text),
               floats * sizeof(float));
    }
    return error;
}
