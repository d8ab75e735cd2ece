# Builds specdec.kernels._native. pyproject.toml runs this on Linux only.
cmake_minimum_required(VERSION 3.25)
project(specdec LANGUAGES CXX)

option(SPECDEC_EMULATE_AVX512 "Run the AVX-512 kernels on SIMDe, to test them on an AVX2 CPU" OFF)
set(SPECDEC_SANITIZE "" CACHE STRING "address or thread, for tests")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
find_package(Threads REQUIRED)

function(ask_python result)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${ARGN} OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(nanobind_ROOT -m nanobind --cmake_dir)
ask_python(MLX_ROOT -m mlx --cmake-dir)
ask_python(mlx_version -c "print(__import__('mlx.core').core.__version__)")
find_package(nanobind CONFIG REQUIRED)
find_package(MLX CONFIG REQUIRED)

set(csrc specdec/kernels/csrc)
file(GLOB sources CONFIGURE_DEPENDS ${csrc}/*.cpp)
# NB_DOMAIN lets the module exchange arrays with MLX's own bindings. NOSTRIP is for profilers.
nanobind_add_module(_native NB_STATIC NOMINSIZE NOSTRIP NB_DOMAIN mlx ${sources}
                    ${csrc}/isa/portable.cpp)
target_link_libraries(_native PRIVATE mlx Threads::Threads)
target_compile_definitions(_native PRIVATE SPECDEC_MLX_VERSION="${mlx_version}")
# No implicit FMA: the compiler could fuse one tile's arithmetic and not another's, and a row's
# result would then depend on the row count.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -fopenmp-simd -Wall
                                       -Wno-psabi)
# Parsing MLX's headers takes most of the build, so the files that need them compile as one.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP primitives)

# Only these files get an instruction set's flags. The CPU is asked at run time which to use.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq
                     -Wno-maybe-uninitialized)  # GCC 12 warns about its own AVX-512 header
  set(avx512_flags ${avx512bw_flags} -mavx512vnni)
  set(isas avx2 avx512 avx512bw)
  if(SPECDEC_EMULATE_AVX512)
    set(avx512_flags ${avx2_flags} -O0)  # optimising SIMDe here takes minutes
    list(REMOVE_ITEM isas avx512bw)
    target_compile_definitions(_native PRIVATE SPECDEC_EMULATE_AVX512)
  endif()
  foreach(isa ${isas})
    target_sources(_native PRIVATE ${csrc}/isa/${isa}.cpp)
    set_source_files_properties(${csrc}/isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}_flags}")
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  target_sources(_native PRIVATE ${csrc}/isa/neon.cpp)
  set_source_files_properties(${csrc}/isa/neon.cpp PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
endif()

if(SPECDEC_SANITIZE)
  target_compile_options(_native PRIVATE -fsanitize=${SPECDEC_SANITIZE} -O1 -g1)
  target_link_options(_native PRIVATE -fsanitize=${SPECDEC_SANITIZE})
endif()

set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/../../mlx/lib")
install(TARGETS _native LIBRARY DESTINATION specdec/kernels)
