#include "torch_stream.h"

#include "runtime/cuda.h"

namespace scifuse::python {

TorchStream::TorchStream(nb::handle generator, uint32_t threads)
    : seed_(generator.attr("initial_seed")),
      offset_(generator.attr("get_offset")),
      set_offset_(generator.attr("set_offset")),
      threads_(threads) {}

nb::object TorchStream::draw(const Host& host, const smc::Plan& plan, smc::StepArgs& args) const {
  // torch splits a larger array into several calls, and fills any other in the order of its memory.
  constexpr int64_t kMostValues = 1 << 29;
  const Tensor& particles = args.particles;
  const int64_t values = particles.shape.count(), filters = plan.batch.count();
  Tensor normals = Tensor::contiguous(nullptr, DType::float32,
                                      plan.batch.followed_by({plan.num_particles, plan.state_size}),
                                      particles.device);
  if (values == 0 || values >= kMostValues || particles.dtype != normals.dtype ||
      particles.shape != normals.shape || particles.stride != normals.stride)
    return {};
  if constexpr (kWithCuda) {
    // A graph reads the generator's state from the device, where only torch can find it.
    if (cuda::is_capturing(particles.device, host.stream())) return {};
    const Host::Output room = host.allocate({values + filters}, DType::float32);
    TorchDraws draws{
        {values, threads_}, {filters, threads_}, nb::cast<uint64_t>(seed_()), 0, room.as<float>()};
    // torch counts words.
    draws.counter = nb::cast<uint64_t>(offset_()) / 4;
    set_offset_(4 * (draws.counter + draws.normals.rounds + draws.uniforms.rounds));
    {
      const WithoutGil released;
      launch_torch_draws(draws, particles.device, plan.device, host.stream());
    }
    normals.data = draws.to;
    args.normals = normals;
    args.uniform =
        Tensor::contiguous(draws.to + values, DType::float32, plan.batch, particles.device);
    return room.array;
  }
  return {};
}

void bind_torch_stream(nb::module_& module) {
  nb::class_<TorchStream>(module, "TorchStream").def(nb::init<nb::handle, uint32_t>());
}

}  // namespace scifuse::python
