# The tokenizers.
