// Times llama.cpp, or ik_llama.cpp with -DIK_LLAMA, as it continues given prompts greedily.
//
//     llama_streams PROMPTS STEPS [the flags of llama-batched-bench]
//
// PROMPTS has a line of token ids for each stream. The output is a line of JSON: the seconds of
// the prompts' forward passes, those of the steps' passes, and the tokens that each stream wrote.

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>
#include <vector>

#include "common.h"
#include "llama.h"

#ifdef IK_LLAMA
using Settings = gpt_params;
static bool parse(int count, char **flags, Settings &out) {
    return gpt_params_parse(count, flags, out);
}
static void forget(llama_context *context) { llama_kv_cache_clear(context); }
#else
#include "arg.h"
using Settings = common_params;
static bool parse(int count, char **flags, Settings &out) {
    return common_params_parse(count, flags, out, LLAMA_EXAMPLE_BENCH);
}
static void forget(llama_context *context) { llama_memory_clear(llama_get_memory(context), false); }
#endif

using Streams = std::vector<std::vector<llama_token>>;

// Computes every stream from position `first` in one batch, and appends each one's next token.
// Returns the seconds of the forward pass, without the choice of tokens.
static double advance(llama_context *context, Streams &streams, size_t first) {
    llama_batch batch = llama_batch_init(llama_n_batch(context), 0, 1);
    std::vector<int> last_rows;
    for (size_t stream = 0; stream < streams.size(); stream++) {
        for (size_t position = first; position < streams[stream].size(); position++) {
            GGML_ASSERT(batch.n_tokens < (int)llama_n_batch(context));
            int row = batch.n_tokens++;
            batch.token[row] = streams[stream][position];
            batch.pos[row] = position;
            batch.n_seq_id[row] = 1;
            batch.seq_id[row][0] = stream;
            batch.logits[row] = position + 1 == streams[stream].size();
        }
        last_rows.push_back(batch.n_tokens - 1);
    }
    int64_t began = ggml_time_us();
    int error = llama_decode(context, batch);
    GGML_ASSERT(!error);
    llama_synchronize(context);
    double seconds = (ggml_time_us() - began) / 1e6;

    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    for (size_t stream = 0; stream < streams.size(); stream++) {
        const float *logits = llama_get_logits_ith(context, last_rows[stream]);
        streams[stream].push_back(std::max_element(logits, logits + vocabulary) - logits);
    }
    llama_batch_free(batch);
    return seconds;
}

static Streams read_prompts(const char *path) {
    Streams prompts;
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
        std::istringstream ids(line);
        prompts.emplace_back(std::istream_iterator<int>(ids), std::istream_iterator<int>());
    }
    return prompts;
}

// The start of each prompt chooses nearly every expert, so no timed pass is the first to read one.
static void warm_up(llama_context *context, Streams streams) {
    size_t length = std::min(streams[0].size(), 64 / streams.size());
    for (auto &stream : streams) stream.resize(length);
    advance(context, streams, 0);
    advance(context, streams, length);
    forget(context);
}

// By default llama.cpp also writes debugging lines, in the middle of a timed pass.
static void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

int main(int count, char **arguments) {
    Settings settings;
    // The parser skips its first argument, which is STEPS here.
    if (count < 3 || !parse(count - 2, arguments + 2, settings)) return 2;
    Streams streams = read_prompts(arguments[1]);
    size_t length = streams.at(0).size(), steps = std::stoul(arguments[2]);

    llama_log_set(log_errors, nullptr);
    llama_backend_init();
#ifdef IK_LLAMA
    const std::string &file = settings.model;
#else
    const std::string &file = settings.model.path;
#endif
    llama_model *model =
        llama_model_load_from_file(file.c_str(), common_model_params_to_llama(settings));
    if (!model) return 1;
    llama_context_params options = common_context_params_to_llama(settings);
    options.n_seq_max = streams.size();
    llama_context *context = llama_init_from_model(model, options);
    if (!context) return 1;

    warm_up(context, streams);
    double prompt_seconds = advance(context, streams, 0), step_seconds = 0;
    for (size_t step = 0; step < steps; step++) {
        step_seconds += advance(context, streams, length + step);
    }

    std::cout << "\n{\"prompt_seconds\": " << prompt_seconds
              << ", \"step_seconds\": " << step_seconds << ", \"written\": [";
    for (size_t stream = 0; stream < streams.size(); stream++) {
        std::cout << (stream ? ", [" : "[");
        for (size_t index = length; index < streams[stream].size(); index++) {
            std::cout << (index > length ? ", " : "") << streams[stream][index];
        }
        std::cout << "]";
    }
    std::cout << "]}" << std::endl;
}
