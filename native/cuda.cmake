# Adds CUDA and NCCL to the `libtorch` target, and our .cu kernels where there is an nvcc that suits.
#
# Headers and libraries are taken from the NVIDIA wheels beside libtorch where they exist, since those are what it was
# built with. The toolkit, or else CUDA_HEADERS, supplies the rest.
set(CUDA_HEADERS "" CACHE PATH "A folder with the `nvidia` folder of the crt and cccl wheels, in place of a toolkit")
set(FLASHINFER "" CACHE PATH "The `flashinfer/data` folder of the flashinfer-python wheel, for paged attention")
option(COHORT_NVCC "Compile the .cu kernels if there is an nvcc" ON)

find_program(NVCC NAMES "$ENV{CUDACXX}" nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NVCC AND NOT CUDA_HEADERS)
  # Asked, since the program on the PATH may be a script that lies outside the toolkit.
  execute_process(COMMAND "${NVCC}" --dryrun -x cu -c /dev/null ERROR_VARIABLE NVCC_STEPS OUTPUT_QUIET)
  if(NVCC_STEPS MATCHES " _HERE_=([^\n]+)")
    get_filename_component(TOOLKIT "${CMAKE_MATCH_1}/.." ABSOLUTE)
  endif()
endif()

get_filename_component(PACKAGES "${LIBTORCH}/.." ABSOLUTE)
file(GLOB CUDA_INCLUDES "${PACKAGES}/nvidia/*/include")
if(CUDA_HEADERS)
  file(GLOB FETCHED_INCLUDES "${CUDA_HEADERS}/nvidia/*/include")
  list(APPEND CUDA_INCLUDES ${FETCHED_INCLUDES})
elseif(TOOLKIT)
  list(APPEND CUDA_INCLUDES "${TOOLKIT}/include")
endif()
find_path(CUDA_CRT_INCLUDE crt/host_defines.h HINTS ${CUDA_INCLUDES})
if(NOT CUDA_CRT_INCLUDE)
  message(FATAL_ERROR "CUDA's headers are missing. Run `npm run setup`, or install the CUDA toolkit, or pass -DCOHORT_CUDA=OFF.")
endif()

# Sets `result` to the first file that matches one of the patterns.
function(first_match result)
  foreach(pattern ${ARGN})
    file(GLOB matches "${pattern}")
    if(matches)
      list(GET matches 0 match)
      set(${result} "${match}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# Ours has to be the very runtime that libtorch loads. NCCL is inside libtorch_cuda in some builds.
first_match(CUDART "${PACKAGES}/nvidia/*/lib/libcudart.so.*" "${LIBTORCH}/lib/libcudart*.so*" "${TOOLKIT}/lib64/libcudart.so.*")
first_match(NCCL "${PACKAGES}/nvidia/nccl/lib/libnccl.so.*" "${LIBTORCH}/lib/libnccl*.so*")
if(NOT CUDART)
  message(FATAL_ERROR "There is no libcudart beside '${LIBTORCH}'. Install PyTorch with its NVIDIA packages.")
endif()
target_compile_definitions(libtorch INTERFACE COHORT_CUDA)
target_include_directories(libtorch SYSTEM INTERFACE ${CUDA_INCLUDES})
# The header of ProcessGroupNCCL reaches into libtorch's C++ front end, which nothing else of ours uses.
set_source_files_properties(native/distributed/backends.cpp PROPERTIES
                            COMPILE_OPTIONS "-isystem;${LIBTORCH}/include/torch/csrc/api/include")
# libtorch_cuda registers its operators as it loads, so it has to stay even where no symbol of it is named.
target_link_libraries(libtorch INTERFACE "-Wl,--push-state,--no-as-needed" "${LIBTORCH}/lib/libtorch_cuda.so"
                      "-Wl,--pop-state" "${LIBTORCH}/lib/libc10_cuda.so" ${CUDART} ${NCCL})

if(CUDART MATCHES "\\.so\\.([0-9]+)[.0-9]*$")
  set(RUNTIME_MAJOR "${CMAKE_MATCH_1}")
endif()
if(COHORT_NVCC AND TOOLKIT)
  execute_process(COMMAND "${NVCC}" --version OUTPUT_VARIABLE NVCC_VERSION)
endif()
if(NOT NVCC_VERSION MATCHES "release ${RUNTIME_MAJOR}\\.")
  message(STATUS "Leaving out the .cu kernels: they need the nvcc of CUDA ${RUNTIME_MAJOR}")
  return()
endif()

set(CMAKE_CUDA_COMPILER "${NVCC}")
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # A newer GPU compiles the PTX for itself. Hopper's own instructions need sm_90a, which older CMake cannot name.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-virtual)
  set(HOPPER_CODE -gencode=arch=compute_90a,code=sm_90a)
endif()
enable_language(CUDA)
set(FLASHINFER_SOURCE native/kernels/cuda/gpu/flashinfer.cu)
file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" native/kernels/cuda/gpu/*.cu)
list(REMOVE_ITEM CUDA_SOURCES ${FLASHINFER_SOURCE})
add_library(cuda_kernels OBJECT ${CUDA_SOURCES})
target_compile_options(cuda_kernels PRIVATE --expt-relaxed-constexpr ${HOPPER_CODE})
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY None CUDA_VISIBILITY_PRESET hidden)
if(COHORT_WERROR)
  set_source_files_properties(${CUDA_SOURCES} PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
  target_compile_options(cuda_kernels PRIVATE --Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Werror)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
target_compile_definitions(libtorch INTERFACE COHORT_CUDA_KERNELS)

if(NOT FLASHINFER)
  message(STATUS "Leaving out FlashInfer's paged attention: FLASHINFER is not set")
  return()
endif()
target_sources(cuda_kernels PRIVATE ${FLASHINFER_SOURCE})
# FlashInfer needs the libcu++ in its wheel. As a system folder that would come after the toolkit's older one.
set_source_files_properties(${FLASHINFER_SOURCE} PROPERTIES
                            INCLUDE_DIRECTORIES "${FLASHINFER}/cccl/libcudacxx/include"
                            COMPILE_OPTIONS "-isystem=${FLASHINFER}/include")
target_compile_definitions(libtorch INTERFACE COHORT_FLASHINFER)
