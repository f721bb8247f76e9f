#include "cpu/plan.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <stdexcept>
#include <string_view>

namespace stagebench {
namespace {

// Far more than any memory, and small enough that sums of such numbers cannot overflow.
constexpr int64_t kLimit = int64_t{1} << 40;

void require(bool condition, std::string_view subject, std::string_view problem) {
  if (!condition)
    throw std::invalid_argument("invalid plan: " + std::string(subject) + " " + std::string(problem));
}

// count * stride, or kLimit if either is negative or the product is that large.
int64_t bounded_product(int64_t count, int64_t stride) {
  int64_t product;
  return count < 0 || stride < 0 || __builtin_mul_overflow(count, stride, &product)
             ? kLimit
             : std::min(product, kLimit);
}

// Returns the offset of the last float that it reaches.
int64_t check_bounds(const Operand& operand, int64_t slices, int64_t arena_size, std::string_view name) {
  require(operand.rank >= 1 && operand.rank <= kMaxRank, name, "has an operand of an unsupported rank");
  int64_t last = bounded_product(1, operand.offset) + bounded_product(slices - 1, operand.advance);
  last += operand.integer;
  int64_t elements = 1;
  for (int axis = 0; axis < operand.rank; ++axis) {
    require(operand.shape[axis] >= 1, name, "has an empty operand");
    last += bounded_product(operand.shape[axis] - 1, operand.stride[axis]);
    elements = bounded_product(elements, operand.shape[axis]);
  }
  require(last < arena_size && elements < kLimit, name, "reaches outside the arena");
  return last;
}

std::vector<std::string_view> operand_terms(std::string_view signature) {
  std::vector<std::string_view> terms;
  for (size_t start = 0; start < signature.size();) {
    const size_t end = std::min(signature.find_first_of(",->", start), signature.size());
    if (end > start) terms.push_back(signature.substr(start, end - start));
    start = end + 1;
  }
  return terms;
}

void check_type(const Operand& operand, std::string_view term, std::string_view name) {
  const auto marked = [&](char mark) { return term.find(mark) != term.npos; };
  require(marked('~') || operand.integer == marked('#'), name, "has an operand of the wrong type");
}

void check_one_shape(const InstructionSpec& instruction, std::string_view term) {
  require(!instruction.operands.empty(), instruction.name, "has no operands");
  const Operand& first = instruction.operands[0];
  for (const Operand& operand : instruction.operands) {
    require(operand.rank > 0 && operand.rank == first.rank &&
                std::equal(first.shape, first.shape + first.rank, operand.shape),
            instruction.name, "has operands of different shapes");
    check_type(operand, term, instruction.name);
  }
}

void check_signature(const InstructionSpec& instruction, std::string_view signature) {
  if (signature.starts_with('*')) return check_one_shape(instruction, signature);
  const std::string& name = instruction.name;
  const std::vector<std::string_view> terms = operand_terms(signature);
  require(terms.size() == instruction.operands.size(), name, "has the wrong number of operands");
  std::map<int, int64_t> lengths;
  for (size_t i = 0; i < terms.size(); ++i) {
    const Operand& operand = instruction.operands[i];
    if (terms[i].ends_with('?') && operand.rank < 0) continue;
    const int rank = std::min(terms[i].find_first_of("#~?"), terms[i].size());
    require(operand.rank == rank, name, "has an operand of the wrong rank");
    check_type(operand, terms[i], name);
    for (int axis = 0; axis < operand.rank; ++axis) {
      const char letter = terms[i][axis];
      const int64_t length = lengths.emplace(std::tolower(letter), operand.shape[axis]).first->second;
      require(length == operand.shape[axis], name, "has operands whose shapes disagree");
      require(std::islower(letter) || length == 1 || operand.stride[axis] == 1 + operand.integer, name,
              "needs adjacent elements");
    }
  }
}

// Along the axis that gives the most parts.
Division division_of(const Operator& op, const InstructionSpec& instruction) {
  const std::string_view signature = op.signature;
  if (signature.starts_with('*')) return {};
  const std::vector<std::string_view> terms = operand_terms(signature);
  const size_t inputs = operand_terms(signature.substr(0, signature.find("->"))).size();
  Division best;
  for (const char letter : std::string_view(op.divisible ? op.divisible : op.separable)) {
    Division along{.axes = {}, .grain = op.divisible && std::islower(letter) ? 1 : 16};
    bool in_every_output = true;
    for (size_t i = 0; i < terms.size(); ++i) {
      const Operand& operand = instruction.operands[i];
      int axis = operand.rank - 1;
      while (axis >= 0 && std::tolower(terms[i][axis]) != std::tolower(letter)) --axis;
      along.axes.push_back(axis);
      if (axis >= 0) along.length = operand.shape[axis];
      in_every_output &= axis >= 0 || i < inputs || operand.rank < 0;
    }
    if (in_every_output && along.length / along.grain > best.length / best.grain) best = along;
  }
  return best;
}

void call_foreign(const Instruction& instruction, const Frame& frame) {
  frame.foreign->make(instruction.ints[0], frame.arena);
}

constexpr Operator kForeign{"foreign",   "->", "", 1, 0, [](const Instruction&) -> int64_t { return 0; },
                            call_foreign};

const Operator& find_operator(const KernelTable& kernels, const std::string& name) {
  if (name == kForeign.name) return kForeign;
  const Operator* const* entry = kernels.operators;
  while (*entry && name != (*entry)->name) ++entry;
  require(*entry, name, "is no operator");
  return **entry;
}

void check_regions(const PlanSpec& spec) {
  const auto check = [&](int64_t offset, int64_t size) {
    require(bounded_product(1, offset) + bounded_product(1, size) <= spec.arena_size, "a region",
            "lies outside the arena");
  };
  require(spec.arena_size > 0 && spec.arena_size < kLimit, "the arena", "has an impossible size");
  require(spec.batch_size > 0, "the batch", "is empty");
  check(spec.progress, 1);
  check(spec.loss.offset, spec.loss.size);
  for (const Region& column : spec.columns) check(column.offset, column.size);
  for (const auto& [home, gradient, next] : spec.residents) {
    for (const int64_t offset : {home.offset, gradient.value_or(0), next.value_or(0)})
      check(offset, home.size);
  }
}

}  // namespace

const KernelTable& kernel_table(int isa) {
#define STAGEBENCH_TABLE(isa) &isa::kTable,
  static constexpr const KernelTable* kTables[] = {STAGEBENCH_EACH_ISA(STAGEBENCH_TABLE)};
  return *kTables[isa];
}

Plan::Plan(PlanSpec spec, int isa, ForeignCalls foreign)
    : spec_(std::move(spec)), kernels_(kernel_table(isa)), foreign_(std::move(foreign)) {
  check_regions(spec_);
  scratch_offset_ = round_to_lines(spec_.arena_size + kSlack);
  for (const StageSpec& stage : spec_.stages) {
    require(stage.slices >= 1 && stage.slices <= spec_.batch_size, "a stage",
            "has an impossible number of slices");
    stages_.push_back({stage.slices, {}});
    for (const InstructionSpec& each : stage.instructions) {
      stages_.back().calls.push_back(call_of(each, stage.slices));
    }
  }
}

Plan::Call Plan::call_of(const InstructionSpec& each, int64_t slices) {
  const Operator& op = find_operator(kernels_, each.name);
  require(each.operands.size() <= kMaxOperands, each.name, "has the wrong number of operands");
  require(&op != &kForeign || (foreign_.make && slices == 1), each.name, "cannot be called here");
  require(each.work >= 0, each.name, "has an impossible cost");
  for (const Operand& operand : each.operands) {
    if (operand.rank == -1) continue;
    const int64_t last = check_bounds(operand, slices, spec_.arena_size, each.name);
    if (!operand.one_slice) continue;
    const auto [offset, size] = slice_region_;
    const int64_t first = std::min(size ? offset : kLimit, operand.offset / 16 * 16);
    slice_region_ = {first, std::max(offset + size, round_to_lines(last + 1)) - first};
  }
  check_signature(each, op.signature);
  const Instruction instruction{each.operands.data(),
                                each.ints.data(),
                                each.reals.data(),
                                static_cast<int>(each.operands.size()),
                                static_cast<int>(each.ints.size()),
                                static_cast<int>(each.reals.size())};
  require((op.int_count < 0 || op.int_count == instruction.int_count) &&
              (op.real_count < 0 || op.real_count == instruction.real_count),
          each.name, "has the wrong number of settings");
  const int64_t scratch = op.prepare(instruction);
  require(scratch != kInvalid, each.name, "has settings that do not fit its operands");
  scratch_size_ = std::max(scratch_size_, scratch);

  const bool divides_itself = op.divisible && std::string_view(op.divisible) == kDividesItself;
  const Division division = divides_itself ? Division{} : division_of(op, each);
  const double possible = divides_itself ? kLimit : division.length / division.grain;
  return {op.run,    instruction,
          each.work, std::ranges::any_of(each.operands, &Operand::sums_slices),
          division,  static_cast<int64_t>(std::clamp(each.work, 1.0, possible))};
}

int64_t Plan::instruction_count() const {
  int64_t count = 0;
  for (const Stage& stage : stages_) count += stage.calls.size();
  return count;
}

}  // namespace stagebench
