// Elementary functions on vectors. NaN passes through each, so that a broken model stays visibly broken.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_ISA {

// exp(x) for x up to 88. The relative error is below 3e-7, or 1.1e-4 when Fast. It is zero below -60: smaller
// results would become subnormal once multiplied, and some CPUs take a hundred cycles over a subnormal.
template <bool Fast = false>
LAMINA_INLINE Vec exp_unclamped(Vec x) {
  // exp(x) = 2^n * exp(r), where n = round(x / ln 2), and a polynomial gives exp(r).
  const Vec shifted = x * 1.44269504f + kRoundingMagic;
  const Vec n = shifted - kRoundingMagic;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts; |r| <= ln(2) / 2
  Vec p;
  if constexpr (Fast) {
    p = ((0.16566842f * r + 0.50496326f) * r + 1.00016419f) * r + 0.99992807f;
  } else {
    p = ((((1.39485758e-3f * r + 8.37512640e-3f) * r + 4.16662183e-2f) * r + 0.166664155f) * r + 0.5f) * r;
    p = (p + 1.0f) * r + 1.0f;
  }
  return x < -60.0f ? Vec{} : p * (Vec)(((VecU32)shifted + 127) << 23);
}

LAMINA_INLINE Vec exp(Vec x) { return exp_unclamped(min(splat(88.0f), x)); }

LAMINA_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

LAMINA_INLINE Vec tanh(Vec x) {
  // Near zero the sigmoid form loses its digits to cancellation, so the Taylor series takes over.
  const Vec s = x * x;
  const Vec series = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
  return s < 0.0625f ? series : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// The normal distribution function, by Abramowitz and Stegun's 7.1.26: absolute error about 1e-7.
LAMINA_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * abs(x));
  const Vec p =
      ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  const Vec tail = 0.5f * p * exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

LAMINA_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::identity:
      break;
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    case Activation::quick_gelu:
      return x * sigmoid(1.702f * x);
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::relu:
      return max(Vec{}, x);
    case Activation::relu2:
      return max(Vec{}, x) * max(Vec{}, x);
  }
  return x;
}

}  // namespace lamina::LAMINA_ISA
