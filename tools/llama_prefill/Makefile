# Builds the example engine against the libmlx of the mlx wheel that PYTHON imports.
PYTHON ?= python3
OUT ?= ../../build/llama-prefill
locate = $(shell "$(PYTHON)" -c "from importlib.util import find_spec; print(list(find_spec('$1').submodule_search_locations)[0])")
MLX := $(call locate,mlx)
WRITER := $(call locate,cacheoracle)/writers

# Always built: it takes seconds, and a binary linked against another environment's libmlx would be the wrong engine.
.PHONY: engine
engine:
	mkdir -p "$(dir $(OUT))"
	$(CXX) -std=c++20 -O1 -Wall -Wextra $(CXXFLAGS) -isystem "$(MLX)/include" -I"$(WRITER)" main.cpp \
		-L"$(MLX)/lib" -lmlx -Wl,-rpath,"$(MLX)/lib" -o "$(OUT)"
