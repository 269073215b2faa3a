// Each line that ends in a comment must not compile, and its error must have the comment's words.
// .ci/steps/nvcc tries them one by one, and the file without any of them.
#include <curail.cuh>

__global__ void scale(const float *, float *, int) {}
__global__ void gather(const float *const *, cudaTextureObject_t) {}

void mistakes(const curail::Context &context, const curail::Stream &stream, float *bare,
              const curail::Buffer<float> &floats, const curail::Buffer<int> &ints,
              const curail::PointerTable<int> &table, const curail::Texture &texture) {
    stream.launch(scale, {1, 1}, floats, floats, 2, reads(ints));
    stream.launch(scale, {1, 1}, ints, floats, 2);                 // not of the parameter's type
    stream.launch(scale, {1, 1}, floats, bare, 2);                 // would escape the ordering
    stream.launch(scale, {1, 1}, floats, 0x1000, 2);               // needs a Buffer or a Range
    stream.launch(scale, {1, 1}, floats, floats, ints);            // does not convert
    stream.launch(scale, {1, 1}, floats, floats);                  // too few arguments
    stream.launch(scale, {1, 1}, floats, floats, 2, 3);            // too many arguments
    stream.launch(scale, {1, 1}, in(floats), floats, 2);           // needs no in() or out()
    stream.launch(scale, {1, 1}, floats, floats, texture);         // not a texture or surface
    stream.launch(gather, {1, 1}, table, texture);                 // table's elements are not
    curail::Buffer<uchar3>::array(context, {4, 4});                // no GPU has texels of this type
    stream.upload_2d(floats, std::vector<int>(4), {2, 2});         // must be of the buffer's type
}
