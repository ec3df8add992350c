// Chooses the path, the model's width, and how many filters are worked on at once.
#include "smc/call.h"
#include "smc/inputs.h"

namespace scifuse::smc {
namespace {

// The tiled path takes a batch in rounds of about this much workspace: more means fewer launches.
constexpr int64_t kRoundBytes = int64_t{256} << 20;
// A CPU thread is worth waking for about this many operations.
constexpr double kWorkPerThread = 3e5;
// What a crew's meeting costs, in tiles; and all of a step's, in spans.
constexpr double kMeeting = 0.5, kSpanMeetings = 2;

// With this many operations for each particle, more multiprocessors repay a span's extra passes.
constexpr double kWorthSpans = 4000;

// Roughly, in one step of one filter.
double operations(const Plan& plan, const Job& job) {
  const double D = job.state_size, search = job.scheme == Scheme::systematic ? 0 : 1000;
  const double model =
      job.custom ? job.custom->operations
                 : D * (40 + 2 * D + job.observation_size) * (plan.model_width == 0 ? 2 : 1);
  const double each = 60 + search + model;
  return (plan.num_particles + 64.0) * each * (plan.dtype == DType::float64 ? 3 : 1);
}

// A slice of a card may lack the multiprocessors for the largest, or for any.
int largest_cluster(const DeviceProperties& device) {
  if (device.compute_capability != 90 || device.multiprocessors < 32) return 1;
  return device.multiprocessors < 100 ? 8 : kMaxClusterTiles;
}

template <class Real>
class Planner {
 public:
  Planner(Plan& plan, const Job& job, int64_t slots, int64_t length, std::optional<Path> prefer)
      : plan_(plan),
        job_(job),
        prefer_(prefer),
        filters_(plan.batch.count()),
        length_(length),
        tiles_(ceil_div(plan.num_particles, kTile)),
        most_tiles_(larger<int64_t>(tiles_, ceil_div(slots, kTile))) {}

  void run() {
    plan_.state_size = job_.state_size;
    plan_.model_width = planned_width(job_.state_size, job_.custom && !plan_.device.is_cuda());
    if (plan_.device.is_cuda()) {
      choose_for_cuda();
    } else {
      choose_for_cpu();
    }
    const double rate =
        plan_.device.is_cuda() ? 5e10 * plan_.device.multiprocessors : 1e10 * plan_.device.threads;
    plan_.seconds_per_step = static_cast<double>(filters_) * operations(plan_, job_) / rate +
                             (plan_.device.is_cuda() ? 5e-6 : 0);
    if (filters_ == 0) return;

    if (plan_.path == Path::resident) {
      measure(plan_.device.is_cuda() ? kMostBlocks / tiles_ : plan_.device.threads);
      return;
    }
    const int64_t most =
        std::clamp<int64_t>(kRoundBytes / bytes_per_filter(), 1, kMostBlocks / (2 * most_tiles_));
    measure(plan_.device.is_cuda() && job_.series ? choose_crews(most) : most);
  }

 private:
  SizedModel model() const { return job_.model<Real>(plan_.model_width); }

  int dynamic_bytes(Holding holding) const {
    const int threads = tile_threads(plan_.num_particles);
    return SharedLayout(model(), holding, threads)
        .bytes(threads, job_.summaries ? job_.state_size : 0);
  }
  bool fits(Holding holding) const {
    return kStaticSharedBytes + dynamic_bytes(holding) <= plan_.device.shared_bytes_per_block;
  }

  bool leaves_device_idle() const {
    return job_.custom && job_.custom->counted && job_.custom->operations >= kWorthSpans &&
           prefer_ != Path::resident && plan_.num_particles > kChunk &&
           4 * filters_ * tiles_ <= plan_.device.multiprocessors;
  }

  void choose_for_cuda() {
    if (job_.observation_size > kMaxResidentObservation || !fits(kStep) || leaves_device_idle())
      plan_.model_width = 0;

    const bool resident = plan_.model_width > 0 && job_.scheme == Scheme::systematic &&
                          prefer_ != Path::tiled && tiles_ <= largest_cluster(plan_.device) &&
                          (!job_.series || fits(kResidentSeries));
    plan_.path = resident ? Path::resident : Path::tiled;
  }

  void choose_for_cpu() {
    const double step = static_cast<double>(filters_) * operations(plan_, job_);
    const auto threads_for = [&](double work) {
      return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, plan_.device.threads));
    };
    // Tiled threads meet at every step, and resident ones only at the end.
    const int tiled = threads_for(step),
              resident = threads_for(step * static_cast<double>(length_));
    const double rounds = static_cast<double>(ceil_div(filters_, resident));
    const bool faster =
        most_tiles_ == 1 ||
        rounds * smaller<double>(tiled, static_cast<double>(filters_ * most_tiles_)) <=
            1.25 * static_cast<double>(filters_);
    plan_.path = prefer_.value_or(faster ? Path::resident : Path::tiled);
    plan_.device.threads = plan_.path == Path::resident ? resident : tiled;
  }

  // How many the whole device is sure to hold.
  int tiled_blocks_at_once() const {
    constexpr int kMostResidentBlocks = 16;
    const int by_memory =
        blocks_by_memory(plan_.device, tiled_series_bytes<Real>(plan_, job_) + kStaticSharedBytes);
    const int by_registers = blocks_per_multiprocessor(model(), kTiledSeries, 1) * kTileThreads /
                             tile_threads(plan_.num_particles);
    return plan_.device.multiprocessors * std::min({by_memory, by_registers, kMostResidentBlocks});
  }

  // Every block of every crew must run at once. Returns the number of crews.
  int64_t choose_crews(int64_t most) {
    const int capacity = tiled_blocks_at_once();
    const auto crews_of = [&](int size) {
      return std::min<int64_t>({filters_, most, capacity / size});
    };
    double best = infinity<double>();
    const int span = span_of<Real>(plan_, job_).rows,
              pieces = span > 0 ? ceil_div(plan_.num_particles, span) : tiles_;
    for (int size = smaller(pieces, capacity); size > 0; --size) {
      const int share = ceil_div(pieces, size);
      size = ceil_div(pieces, share);
      const double cost = static_cast<double>(ceil_div(filters_, crews_of(size))) *
                          (share + (span > 0 ? kSpanMeetings : kMeeting));
      if (cost < best) plan_.blocks_per_filter = size;
      best = smaller(best, cost);
      if (crews_of(size) == filters_) break;
    }

    return crews_of(plan_.blocks_per_filter);
  }

  int64_t bytes_per_filter() {
    constexpr int kEnoughToHideAlignment = 64;
    plan_.filters_at_once = kEnoughToHideAlignment;
    Arena arena;
    lay_out<Real>(arena, plan_, job_);
    return arena.used() / kEnoughToHideAlignment;
  }

  void measure(int64_t filters_at_once) {
    plan_.filters_at_once = smaller(filters_at_once, filters_);
    Arena arena;
    lay_out<Real>(arena, plan_, job_);
    plan_.workspace_bytes = arena.bytes() * workspaces(plan_);
  }

  Plan& plan_;
  const Job& job_;
  std::optional<Path> prefer_;
  int64_t filters_, length_;
  int tiles_;
  int64_t most_tiles_;  // of particles or of slots
};

Plan complete(Plan plan, const Job& job, int64_t slots, int64_t length,
              std::optional<Path> prefer) {
  with_real(plan.dtype,
            [&]<class Real>() { Planner<Real>(plan, job, slots, length, prefer).run(); });
  return plan;
}

int size_at(const Tensor& tensor, int axis_from_end) {
  return static_cast<int>(tensor.shape.from_end(axis_from_end));
}

Job job_of(const ModelArgs& model) {
  if (const auto* custom = std::get_if<CustomModelArgs>(&model))
    return {.state_size = custom->state_size, .custom = custom};
  const Tensor& C = std::get<LinearGaussianArgs>(model).C;
  return {size_at(C, 1), size_at(C, 2)};
}

}  // namespace

Job job_of(const StepArgs& args) { return job_of(args.model); }
Job job_of(const ResampleArgs& args) { return {.scheme = args.scheme}; }
Job job_of(const FilterArgs& args) {
  Job job = job_of(args.model);
  job.scheme = args.scheme;
  job.series = true;
  job.summaries = args.keep != Keep::likelihood;
  return job;
}

Plan plan(const StepArgs& args, const DeviceProperties& device, std::optional<Path> prefer) {
  const Shape batch = validate(args);
  const int P = size_at(args.particles, 2);
  return complete(
      {.device = device, .dtype = args.particles.dtype, .batch = batch, .num_particles = P},
      job_of(args), P, 1, prefer);
}

Plan plan(const ResampleArgs& args, const DeviceProperties& device, std::optional<Path> prefer) {
  const Shape batch = validate(args);
  const int P = size_at(args.log_weights, 1);
  return complete(
      {.device = device, .dtype = args.log_weights.dtype, .batch = batch, .num_particles = P},
      job_of(args), args.num_samples.value_or(P), 1, prefer);
}

Plan plan(const FilterArgs& args, const DeviceProperties& device, std::optional<Path> prefer) {
  const Shape batch = validate(args);
  const int P =
      args.start ? size_at(args.start->particles, 2) : static_cast<int>(args.num_particles);
  const Job job = job_of(args);
  const DType dtype = job.custom ? job.custom->dtype : args.observations.dtype;
  return complete({.device = device, .dtype = dtype, .batch = batch, .num_particles = P}, job, P,
                  size_at(args.observations, 2) + 1, prefer);
}

}  // namespace scifuse::smc
