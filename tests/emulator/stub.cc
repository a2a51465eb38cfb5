// The CUDA toolkit ships a libcuda.so to link against, in which every call fails. This one lies
// beside the double, so that every test shows that Bitmend passes it over.

enum { CUDA_ERROR_STUB_LIBRARY = 34 };

extern "C" int cuInit(unsigned) { return CUDA_ERROR_STUB_LIBRARY; }
