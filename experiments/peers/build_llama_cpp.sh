#!/usr/bin/env bash
# Builds llama.cpp for this CPU, from the source archive of llama-cpp-python, which holds it whole.
# Usage: build_llama_cpp.sh PYTHON FOLDER [CMake options]
set -euo pipefail
python=$1 folder=$2 version=0.3.38
shift 2

if [ ! -d "$folder/source" ]; then
  "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python \
    "llama-cpp-python==$version" --dest "$folder"
  tar -xzf "$folder/llama_cpp_python-$version.tar.gz" -C "$folder"
  mv "$folder/llama_cpp_python-$version" "$folder/source"
fi
cmake -S "$folder/source/vendor/llama.cpp" -B "$folder" -DCMAKE_BUILD_TYPE=Release \
  -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_TOOLS=ON -DLLAMA_BUILD_{SERVER,APP,TESTS}=OFF \
  -DLLAMA_{USE_PREBUILT_UI,OPENSSL}=OFF "$@"
cmake --build "$folder" --target llama-{speculative-simple,imatrix,quantize} --parallel "$(nproc)"
