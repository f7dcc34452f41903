"""Text generation from the directories that MNN's LLM exporter writes.

- `config.py`, `weight_file.py`, `embeddings.py`, `tokenizer/`: read the directory.
- `step_graph.py`: turns the file's graph into one step over explicit state.
- `decoder.py`: compiles that step, runs it, and reuses the state of earlier calls.
- `sampling.py`, `text.py`, `chat.py`: from logits to tokens, from tokens to text, from messages to a prompt.
- `loading.py`, `model.py`: the public interface.
"""
