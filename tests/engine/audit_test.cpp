#include "engine/audit.h"

#include <gmock/gmock.h>

#include "core/tensor/noise.h"

namespace lockstep {
namespace {

using enum AuditVerdict::Kind;

GradientDigest digest_of_one(const at::Tensor& tensor, bool exact) {
  DigestSums sums(exact);
  sums.add(0, 0, tensor);
  sums.add(0, 1, tensor * 1e-9);
  return sums.finish();
}

// `error` gives what a rank adds to the true digest of the micro-batch that it is `witness` of.
AuditVerdict verdict_of(int ranks, const std::function<int(int rank, int witness)>& error) {
  std::vector<Testimony> all(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int witness = 0; witness < 3; ++witness)
      all[rank][witness].bits =
          (1000 * ((rank + (2 * ranks) - witness) % ranks)) + error(rank, witness);
  }
  return judge_testimonies(all, 0);
}

TEST(GradientDigest, EveryFlippedBitShowsInExactMode) {
  for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
    const at::Tensor gradient = uniform_noise(Key(1), {3, 5}, type);
    const GradientDigest sound = digest_of_one(gradient, true);
    EXPECT_TRUE(agree(sound, digest_of_one(gradient.t().contiguous().t(), true), 0));
    for (size_t bit = 0; bit < 8 * gradient.nbytes(); ++bit) {
      const at::Tensor flipped = gradient.clone();
      static_cast<uint8_t*>(flipped.data_ptr())[bit / 8] ^= 1U << (bit % 8);
      EXPECT_FALSE(agree(sound, digest_of_one(flipped, true), 1)) << bit;
    }
  }
}

TEST(GradientDigest, OtherwiseRoundingPassesAndALargerErrorDoesNot) {
  const at::Tensor gradient = uniform_noise(Key(1), {100}, at::kFloat) - 0.5;
  const GradientDigest sound = digest_of_one(gradient, false);
  EXPECT_TRUE(agree(sound, digest_of_one(gradient * 1.00001, false), 1e-3));
  for (const double error : {0.01, 1e30, double{NAN}}) {
    const at::Tensor wrong = gradient.clone();
    wrong[7] += error;
    EXPECT_FALSE(agree(sound, digest_of_one(wrong, false), 1e-3)) << error;
  }
  EXPECT_TRUE(
      agree(digest_of_one(gradient * NAN, false), digest_of_one(gradient * NAN, false), 1e-3));
}

TEST(AuditVerdict, NamesTheRankThatErredAndNoOther) {
  for (int ranks = 1; ranks <= 5; ++ranks) {
    EXPECT_EQ(verdict_of(ranks, [](int, int) { return 0; }).kind, kClean);
    EXPECT_EQ(verdict_of(ranks, [](int, int witness) { return witness; }).kind, kUnrepeatable);
    for (int faulty = 0; faulty < ranks; ++faulty) {
      for (int erred = 0; erred < 3; ++erred) {
        const AuditVerdict once = verdict_of(
            ranks, [&](int rank, int witness) { return int{rank == faulty && witness == erred}; });
        const bool lacks_third = ranks == 2 && erred == 1;
        EXPECT_EQ(once.kind, lacks_third ? kUndecided : kFaulty);
        EXPECT_EQ(once.ranks, lacks_third ? std::set({0, 1}) : std::set({faulty}));
      }
      if (ranks == 1) continue;
      const AuditVerdict always =
          verdict_of(ranks, [&](int rank, int) { return int{rank == faulty}; });
      EXPECT_EQ(always.kind, ranks == 2 ? kUndecided : kFaulty);
      EXPECT_EQ(always.ranks, ranks == 2 ? std::set({0, 1}) : std::set({faulty}));
    }
  }
}

}  // namespace
}  // namespace lockstep
