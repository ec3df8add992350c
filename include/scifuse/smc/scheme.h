#pragma once

namespace scifuse::smc {

// Slot i of n takes the first particle whose share of the cumulative weight exceeds its position.
enum class Scheme : unsigned char {
  systematic,   // (i + u) / n
  stratified,   // (i + u[i]) / n
  multinomial,  // u[i]
  residual,     // floor(n * weight) copies of each, then multinomial on what that leaves
};

}  // namespace scifuse::smc
