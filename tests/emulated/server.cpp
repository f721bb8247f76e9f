// Answers plugin.py's calls to the executor, from standard input, with the fastest kernels of this build.
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "bindings/fields.h"

using namespace stagebench;

namespace {

// What the current call's arguments point to.
std::deque<std::vector<char>> buffers;
std::deque<Plan> plans;

void receive_bytes(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) std::exit(0);
}

template <class T>
struct Array {
  std::span<T> values;
  Ints lengths;

  T* data() const { return values.data(); }
  size_t size() const { return values.size(); }
  size_t ndim() const { return lengths.size(); }
  size_t shape(size_t axis) const { return lengths[axis]; }
};
using Fields = ArrayFields<Array>;

// Every item starts with a number: -1 for None, or else its length.
template <class T>
T receive();

template <class Number>
  requires std::is_arithmetic_v<Number>
void fill(Number& number, int64_t) {
  std::conditional_t<std::is_floating_point_v<Number>, double, int64_t> wide;
  receive_bytes(&wide, sizeof wide);
  number = wide;
}

void fill(std::string& text, int64_t length) {
  text.resize(length);
  receive_bytes(text.data(), length);
}

template <class T>
void fill(std::vector<T>& items, int64_t length) {
  while (length-- > 0) items.push_back(receive<T>());
}

template <class... T>
void fill(std::tuple<T...>& fields, int64_t) {
  fields = std::tuple<T...>{receive<T>()...};
}

template <class T>
void fill(Array<T>& array, int64_t length) {
  array.lengths = receive<Ints>();
  const auto number = receive<size_t>();  // an array that came before is shared, not sent again
  if (number == buffers.size())
    receive_bytes(buffers.emplace_back(length * sizeof(T)).data(), length * sizeof(T));
  array.values = {reinterpret_cast<T*>(buffers[number].data()), static_cast<size_t>(length)};
}

void fill(const Plan*& plan, int64_t length) {
  PlanFields fields;
  fill(fields, length);
  plan = &plans.emplace_back(to_plan(fields), 0);
}

template <class T>
void fill(std::optional<T>& item, int64_t length) {
  if (length >= 0) fill(item.emplace(), length);
}

template <class T>
T receive() {
  int64_t length;
  receive_bytes(&length, sizeof length);
  T item{};
  fill(item, length);
  return item;
}

double answer(const std::string& call) {
  if (call == "train") {
    const auto [bound, steps, optimizer, losses, seconds, threads] =
        receive<std::tuple<std::vector<Fields::Binding>, Fields::Steps, Fields::Optimizer, Array<float>,
                           Array<double>, int>>();
    return train(each_of(bound, to_bound_plan), to_steps(steps), to_optimizer(optimizer), losses.values,
                 seconds.values, threads);
  }
  if (call == "evaluate") {
    const auto [bound, steps, results, threads] =
        receive<std::tuple<Fields::Binding, Fields::Steps, Array<float>, int>>();
    evaluate(to_bound_plan(bound), to_steps(steps), results.values, threads);
    return 0;
  }
  const auto [bound, step, gradients, threads] =
      receive<std::tuple<Fields::Binding, Fields::Steps, std::vector<Array<float>>, int>>();
  return differentiate(to_bound_plan(bound), to_steps(step), each_of(gradients, span_of), threads);
}

}  // namespace

// The reply is the result, then the contents of every array that came with the call.
int main() {
  while (true) {
    const double result = answer(receive<std::string>());
    std::fwrite(&result, sizeof result, 1, stdout);
    for (const std::vector<char>& bytes : buffers) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    std::fflush(stdout);
    buffers.clear();
    plans.clear();
  }
}
