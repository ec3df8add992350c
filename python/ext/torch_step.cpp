// The usual steps on tensors, with no Python around them. Each does nothing, and gives None, if an
// argument needs converting or the dispatcher.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "step.h"
#include "torch_stream.h"

namespace scifuse::python {
namespace {

struct PlainStep {
  static constexpr int kData = 3, kModel = 7;

  // The particles, the weights, the observation, and then linear_gaussian_of()'s.
  std::array<nb::handle, kData + kModel> tensors;
  nb::handle draws;       // a key or a TorchStream
  nb::handle stream_for;  // if `draws` is None, this may give a TorchStream for a GPU's index
  int64_t time = 0, first_filter = 0;
  bool common_noise = false;
  double process_noise, obs_noise;
  bool predict = true, want_likelihood = false;
};

bool have_one_real_type(const smc::StepArgs& args, const smc::LinearGaussianArgs& model) {
  const DType type = args.particles.dtype;
  return (type == DType::float32 || type == DType::float64) && args.log_weights.dtype == type &&
         args.observation.dtype == type && model.A.dtype == type && model.C.dtype == type;
}

nb::object run(const TorchHost& torch, const PlainStep& step) {
  const auto& tensors = step.tensors;
  if (!torch.is_unwatched(tensors, true) || torch.has_forward_mode()) return nb::none();
  Viewer view;
  bool viewed = false;
  try {
    smc::StepArgs args{
        .model = linear_gaussian_of(view, [&](int k) { return tensors[PlainStep::kData + k]; }),
        .particles = view("particles", tensors[0]),
        .log_weights = view("log_weights", tensors[1]),
        .observation = view("observation", tensors[2]),
        .random = {.time = step.time,
                   .first_filter = step.first_filter,
                   .common_noise = step.common_noise},
        .predict = step.predict};
    viewed = true;
    auto& model = std::get<smc::LinearGaussianArgs>(args.model);
    if (!have_one_real_type(args, model) || args.observation.shape.rank == 0) return nb::none();
    model.Q.scale = step.process_noise;
    model.R.scale = step.obs_noise;

    const Device device = args.particles.device;
    const nb::object draws = step.draws.is_none() && step.stream_for.is_valid() && device.is_cuda()
                                 ? step.stream_for(device.cuda_index)
                                 : nb::borrow(step.draws);
    int64_t key = 0;
    const TorchStream* stream = nullptr;
    if (PyLong_CheckExact(draws.ptr()) ? !nb::try_cast(draws, key)
                                       : !nb::try_cast(draws, stream, false) || !stream)
      return nb::none();
    args.random.key = key;

    const Host host(torch, tensors[0], device);
    const smc::Plan plan = smc::plan(args, host.properties(), Host::smc_path());
    const nb::object drawn = stream ? stream->draw(host, plan, args) : nb::none();
    if (!drawn.is_valid()) return nb::none();
    const auto outputs = run_step(host, plan, args, step.want_likelihood, false);
    return step.want_likelihood
               ? nb::make_tuple(outputs[0].array, outputs[1].array, outputs[2].array)
               : nb::make_tuple(outputs[0].array, outputs[1].array);
  } catch (const std::invalid_argument&) {
    if (viewed) throw;
    return nb::none();
  }
}

// The tuples are those of smc_step, but that `random` lacks the key.
nb::object plain_step(const TorchHost& torch, const nb::tuple& data, const nb::tuple& arrays,
                      nb::handle draws, const std::tuple<int64_t, int64_t, bool>& random,
                      const std::tuple<double, double, bool, bool>& options) {
  PlainStep step{.draws = draws};
  for (int k = 0; k < PlainStep::kData; ++k) step.tensors[k] = Python::item(data, k);
  for (int k = 0; k < PlainStep::kModel; ++k)
    step.tensors[PlainStep::kData + k] = Python::item(arrays, k);
  std::tie(step.time, step.first_filter, step.common_noise) = random;
  std::tie(step.process_noise, step.obs_noise, step.predict, step.want_likelihood) = options;
  return run(torch, step);
}

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

// Null if there is none.
nb::handle entry(nb::handle dictionary, nb::handle key) {
  return dictionary.is_valid() && PyDict_Check(dictionary.ptr())
             ? PyDict_GetItem(dictionary.ptr(), key.ptr())
             : nullptr;
}

bool is_empty(nb::handle hooks) { return hooks.is_valid() && nb::len(hooks) == 0; }

// nn.ParticleFilterStep.
class ModuleStep {
 public:
  ModuleStep(const TorchHost& torch, nb::object forward, std::vector<nb::object> own_hooks,
             std::vector<nb::object> global_hooks, nb::object stream_for)
      : torch_(torch),
        forward_(std::move(forward)),
        stream_for_(std::move(stream_for)),
        own_hooks_(std::move(own_hooks)),
        global_hooks_(std::move(global_hooks)) {}

  // Also gives None unless torch would call the class's own forward, and nothing else.
  nb::object call(nb::handle module, const nb::tuple& args, const nb::dict& kwargs) const {
    const std::size_t count = args.size();
    const nb::handle named_key = entry(kwargs, names_.key);
    if (count < 3 || count + kwargs.size() > 4 || kwargs.size() != (named_key.is_valid() ? 1 : 0))
      return nb::none();
    const nb::object own = attributes_of(module);
    const auto is_unset = [&](const nb::object& name) { return is_empty(entry(own, name)); };
    if (entry(own, names_.forward).is_valid() || entry(own, names_.compiled).is_valid() ||
        !nb::getattr(module.type(), names_.forward).is(forward_) ||
        !std::ranges::all_of(own_hooks_, is_unset) || !std::ranges::all_of(global_hooks_, is_empty))
      return nb::none();
    const nb::handle key = count == 4             ? Python::item(args, 3)
                           : named_key.is_valid() ? named_key
                                                  : Py_None;
    return forward(module, Python::item(args, 0), Python::item(args, 1), Python::item(args, 2),
                   key);
  }

  nb::object forward(nb::handle module, nb::handle particles, nb::handle log_weights,
                     nb::handle observation, nb::handle key) const {
    const nb::object own = attributes_of(module);
    const nb::handle buffers = entry(own, names_.buffers), none = Py_None;
    // Another thread may replace them while the step runs.
    const nb::object A = nb::borrow(entry(buffers, names_.A)),
                     C = nb::borrow(entry(buffers, names_.C));
    const nb::handle process_noise = entry(own, names_.process_noise),
                     obs_noise = entry(own, names_.obs_noise);
    const auto is_real = [](nb::handle x) { return x.is_valid() && Python::is_real(x); };
    if (!A.is_valid() || !C.is_valid() || !is_real(process_noise) || !is_real(obs_noise))
      return nb::none();
    return run(torch_, {.tensors = {particles, log_weights, observation, A, C, none, none, none,
                                    none, none},
                        .draws = key,
                        .stream_for = stream_for_,
                        .process_noise = nb::cast<double>(process_noise),
                        .obs_noise = nb::cast<double>(obs_noise)});
  }

 private:
  static nb::object attributes_of(nb::handle module) {
    PyObject* found = PyObject_GenericGetDict(module.ptr(), nullptr);
    if (!found) throw nb::python_error();
    return nb::steal(found);
  }

  const TorchHost& torch_;
  nb::object forward_, stream_for_;
  std::vector<nb::object> own_hooks_;     // names
  std::vector<nb::object> global_hooks_;  // dictionaries
  struct {
    nb::object key = interned("key"), forward = interned("forward"),
               compiled = interned("_compiled_call_impl"), buffers = interned("_buffers"),
               A = interned("A"), C = interned("C"), process_noise = interned("process_noise"),
               obs_noise = interned("obs_noise");
  } names_;
};

}  // namespace

void bind_torch_step(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg value;
  module.def("smc_plain_step", &plain_step, value, value, value, any, value, value);
  nb::class_<ModuleStep>(module, "ModuleStep")
      .def(nb::init<const TorchHost&, nb::object, std::vector<nb::object>, std::vector<nb::object>,
                    nb::object>(),
           nb::keep_alive<1, 2>())
      .def("call", &ModuleStep::call)
      .def("forward", &ModuleStep::forward, value, any, any, any, any);
}

}  // namespace scifuse::python
