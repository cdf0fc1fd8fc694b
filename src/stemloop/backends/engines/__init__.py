"""Sample from vLLM or SGLang servers, over HTTP."""
