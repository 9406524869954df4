// Records autograd's graph from the description in fused_act/ops/mlp/graph.py, which explains it.
// A checkpoint's other half may run in Python, so both save the same tensors in the same order.
#pragma once

#include <ATen/ops/alias.h>
#include <torch/csrc/autograd/custom_function.h>

#include <atomic>
#include <list>

#include "python.h"

namespace fused_act {

// Every tensor and option of a graph has a slot. The op's own arguments come first.
using Slots = std::vector<c10::IValue>;
using Indices = std::vector<size_t>;

// Counts the times that an activation was defined again.
inline std::atomic<int64_t> redefinitions = 0;

// bucketed.h defines these, since its ops also record graphs.
class BucketedOp;
inline BucketedOp* find_bucketed(const std::string& name);
inline std::optional<Tensors> run_unwatched(BucketedOp& op, const torch::jit::Stack& arguments);

// A call of an op, with arguments from the slots.
struct Pass {
  c10::OperatorHandle op;
  BucketedOp* direct;
  torch::jit::Stack known;
  std::vector<std::pair<size_t, size_t>> later;  // a position, and its slot
  Indices outputs;

  Pass(const std::string& name, const py::dict& constants, const py::dict& slots, Indices outputs)
      : op(find_op(name)),
        direct(find_bucketed(name)),
        known(read_arguments(op, constants)),
        outputs(std::move(outputs)) {
    for (const auto [key, slot] : slots) {
      const auto position = op.schema().argumentIndexWithName(key.cast<std::string>());
      later.emplace_back(position.value(), slot.cast<size_t>());
    }
  }

  // The dispatcher's way is for modes, the profiler, a second derivative and Python's kernels.
  void run(Slots& slots, c10::ArrayRef<size_t> results, bool may_record) const {
    auto stack = known;
    for (const auto& [position, slot] : later) {
      if (!slots[slot].isNone()) stack[position] = slots[slot];
    }
    auto found = may_record ? std::nullopt : run_unwatched(*direct, stack);
    if (!found) {
      op.callBoxed(stack);
      found = tensors_in(std::move(stack[0]));
    }
    for (size_t i = 0; i < results.size(); ++i) slots[results[i]] = std::move((*found)[i]);
  }
};

struct Placeholder {
  // Each part of the shape is a number, or with a slot, a slice of that tensor's shape.
  using Part = std::tuple<std::optional<size_t>, int64_t, std::optional<int64_t>>;

  size_t slot;
  std::vector<Part> parts;

  at::Tensor make(const Slots& slots) const {
    at::DimVector sizes;
    for (const auto& [source, start, stop] : parts) {
      if (!source) {
        sizes.push_back(start);
        continue;
      }
      const auto shape = slots[*source].toTensor().sizes();
      const auto at = [&](int64_t dim) {
        return dim < 0 ? shape.end() + dim : shape.begin() + dim;
      };
      sizes.append(at(start), stop ? at(*stop) : shape.end());
    }
    const BelowAutograd below;
    return at::empty_strided(sizes, at::DimVector(sizes.size(), 0), slots[0].toTensor().options());
  }
};

struct Graph;

struct Node {
  const Graph* graph;
  Indices inputs, outputs, incoming, saved, gradients, shortcuts;
  std::optional<size_t> edge;  // the slot of a first input that has no numbers, and is not saved
};

// Never freed, since nodes point to it, and it holds Python's objects.
struct Graph {
  std::vector<std::string> names;  // of the slots
  size_t operands, arguments;  // how many slots are the op's tensors, and those with its options
  std::vector<std::variant<Pass, Placeholder, Node>> steps;
  Indices results;
  Pass backward;
  size_t wanted;     // the slot for the names of the backward's outputs
  bool saves_owner;  // whether Python's nodes save an empty tensor that keeps them alive
  py::object check_formula;
};

// What a node has at hand for the next one waits here, on the same thread. That thread may run
// other backward passes in between.
class Shortcuts {
 public:
  using Found = std::vector<std::pair<size_t, c10::IValue>>;

  static void offer(const at::Tensor& gradient, Found found) {
    if (gradient.is_inference()) return;  // It has no version.
    waiting().remove_if([](const Offer& each) { return each.gradient.expired(); });
    waiting().push_back({Weak(gradient.getIntrusivePtr()), gradient._version(), std::move(found)});
  }

  static Found take(const at::Tensor& gradient) {
    for (auto each = waiting().begin(); each != waiting().end(); ++each) {
      if (each->gradient._unsafe_get_target() != gradient.unsafeGetTensorImpl()) continue;
      auto offer = std::move(*each);
      waiting().erase(each);
      // Autograd may have added another gradient to this one in place.
      return offer.version == gradient._version() ? std::move(offer.found) : Found();
    }
    return {};
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Offer {
    Weak gradient;
    int64_t version;
    Found found;
  };

  // Never freed, since a thread may end after CUDA has.
  static std::list<Offer>& waiting() {
    thread_local auto* offers = new std::list<Offer>();
    return *offers;
  }
};

// Compiled autograd traces its backward. So all that it saves besides tensors is in tuples, whose
// numbers that leaves constant, and in no list, which it could not hash.
struct FusedAct : torch::autograd::Function<FusedAct> {
  using Context = torch::autograd::AutogradContext;
  using Variables = torch::autograd::variable_list;
  static constexpr bool is_traceable = true;

  static Variables forward(Context* ctx, at::TensorList /*inputs*/, const Node* node,
                           const Slots* slots, Variables* saved) {
    std::vector<c10::IValue> options(slots->begin() + node->graph->operands,
                                     slots->begin() + node->graph->arguments);
    for (auto& option : options) {
      if (option.isList()) option = c10::ivalue::Tuple::create(option.toListRef().vec());
    }
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(std::move(options));
    ctx->saved_data["node"] =
        c10::ivalue::Tuple::create(reinterpret_cast<int64_t>(node), redefinitions.load());
    ctx->save_for_backward(std::move(*saved));
    ctx->set_materialize_grads(node->outputs.size() > 1);
    Variables outputs;
    for (const size_t slot : node->outputs) outputs.push_back((*slots)[slot].toTensor());
    return outputs;
  }

  static Variables backward(Context* ctx, const Variables& grads) {
    const auto& own = ctx->saved_data["node"].toTupleRef().elements();
    const auto& node = *reinterpret_cast<const Node*>(own[0].toInt());
    const auto& graph = *node.graph;
    Variables gradients(node.inputs.size() + 3);  // the last three for forward's other arguments
    if (!grads[0].defined() || node.gradients.empty()) {
      gradients[0] = grads[0];
      return gradients;
    }
    Slots slots = restored(ctx, node, grads);
    if (own[1].toInt() != redefinitions) {
      const py::gil_scoped_acquire locked;
      graph.check_formula();
    }

    const auto running = torch::autograd::get_current_node();  // none under compiled autograd
    if (running && node.edge && at::GradMode::is_enabled()) {
      const auto& edge = running->next_edge(0);
      const auto stand_in = edge.function->input_metadata(edge.input_nr).zeros_like();
      torch::autograd::impl::set_gradient_edge(stand_in, edge);
      slots[*node.edge] = stand_in;
    }
    const bool may_cut = running && !at::GradMode::is_enabled() && running->pre_hooks().empty() &&
                         running->post_hooks().empty();
    for (auto& [slot, tensor] : Shortcuts::take(grads[0])) {
      if (may_cut) slots[slot] = std::move(tensor);
    }
    c10::SmallVector<size_t, 16> wanted;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (ctx->needs_input_grad(i) && slots[node.gradients[i]].isNone()) {
        wanted.push_back(node.gradients[i]);
      }
    }
    const bool cuts = may_cut && !node.shortcuts.empty() && ctx->needs_input_grad(0);
    if (cuts) wanted.append(node.shortcuts.begin(), node.shortcuts.end());
    if (!wanted.empty()) compute(graph, slots, wanted);

    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (ctx->needs_input_grad(i)) gradients[i] = slots[node.gradients[i]].toTensor();
    }
    if (cuts) {
      Shortcuts::Found found;
      for (const size_t slot : node.shortcuts) found.emplace_back(slot, slots[slot]);
      Shortcuts::offer(gradients[0], std::move(found));
    }
    return gradients;
  }

 private:
  static Slots restored(Context* ctx, const Node& node, const Variables& grads) {
    Slots slots(node.graph->names.size());
    const auto saved = ctx->get_saved_variables();
    for (size_t i = 0; i < node.saved.size(); ++i) slots[node.saved[i]] = saved[i];
    for (size_t i = 0; i < node.incoming.size(); ++i) slots[node.incoming[i]] = grads[i];
    size_t slot = node.graph->operands;
    for (const auto& option : ctx->saved_data["options"].toTupleRef().elements()) {
      slots[slot++] = option.isTuple() ? as_list(option.toTupleRef().elements()) : option;
    }
    return slots;
  }

  static c10::IValue as_list(c10::ArrayRef<c10::IValue> numbers) {
    const bool are_ints = !numbers.empty() && numbers[0].isInt();
    c10::impl::GenericList list(are_ints ? c10::TypePtr(c10::IntType::get())
                                         : c10::TypePtr(c10::FloatType::get()));
    for (const auto& each : numbers) list.push_back(each);
    return list;
  }

  static void compute(const Graph& graph, Slots& slots, c10::ArrayRef<size_t> wanted) {
    std::string names;
    for (const size_t slot : wanted)
      names.append(names.empty() ? "" : ",").append(graph.names[slot]);
    slots[graph.wanted] = std::move(names);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    graph.backward.run(slots, wanted, at::GradMode::is_enabled());
  }
};

inline Tensors record(const Graph& graph, c10::ArrayRef<c10::IValue> arguments, bool hooked) {
  Slots slots = arguments.vec();
  slots.resize(graph.names.size());
  // F.linear would save a copy too.
  if (slots[0].toTensor().dim() > 2) slots[0] = slots[0].toTensor().contiguous();
  Tensors views(graph.operands);
  for (const auto& step : graph.steps) {
    if (const auto* pass = std::get_if<Pass>(&step)) {
      const BelowAutograd below;
      pass->run(slots, pass->outputs, /*may_record=*/false);
    } else if (const auto* placeholder = std::get_if<Placeholder>(&step)) {
      slots[placeholder->slot] = placeholder->make(slots);
    } else {
      const auto& node = std::get<Node>(step);
      Tensors inputs;
      FusedAct::Variables saved;
      for (const size_t slot : node.inputs) inputs.push_back(slots[slot].toTensor());
      for (const size_t slot : node.saved) {
        const bool is_operand = slot < graph.operands;
        if (is_operand && !views[slot].defined()) views[slot] = at::alias(slots[slot].toTensor());
        saved.push_back(is_operand ? views[slot] : slots[slot].toTensor());
      }
      if (hooked && graph.saves_owner && !saved.empty()) {
        saved.push_back(slots[node.outputs[0]].toTensor().new_empty({0}));
      }
      try {
        auto made = FusedAct::apply(at::TensorList(inputs), &node, &std::as_const(slots), &saved);
        for (size_t i = 0; i < made.size(); ++i) slots[node.outputs[i]] = std::move(made[i]);
      } catch (...) {
        // A checkpoint stops its recomputation by throwing. The node then still holds an output
        // that it was about to save, and the two would keep each other alive.
        for (const size_t slot : node.outputs) slots[slot].toTensor().detach_();
        throw;
      }
    }
  }
  Tensors results;
  for (const size_t slot : graph.results) results.push_back(slots[slot].toTensor());
  return results;
}

inline Pass read_pass(py::handle pass) {
  return {pass.attr("op").cast<std::string>(), pass.attr("constants"), pass.attr("slots"),
          pass.attr("outputs").cast<Indices>()};
}

// Reads what fused_act/integrations/registry/graphs.py made.
inline const Graph* read_graph(py::handle described) {
  const auto get = [](py::handle owner, const char* name) {
    return owner.attr(name).cast<Indices>();
  };
  auto* graph = new Graph{described.attr("names").cast<std::vector<std::string>>(),
                          described.attr("operands").cast<size_t>(),
                          described.attr("arguments").cast<size_t>(),
                          {},
                          get(described, "results"),
                          read_pass(described.attr("backward")),
                          described.attr("wanted").cast<size_t>(),
                          described.attr("saves_owner").cast<bool>(),
                          described.attr("check_formula")};
  for (const auto step : described.attr("steps")) {
    if (py::hasattr(step, "op")) {
      graph->steps.emplace_back(read_pass(step));
    } else if (py::hasattr(step, "parts")) {
      graph->steps.emplace_back(
          Placeholder{step.attr("slot").cast<size_t>(),
                      step.attr("parts").cast<std::vector<Placeholder::Part>>()});
    } else {
      graph->steps.emplace_back(Node{graph, get(step, "inputs"), get(step, "outputs"),
                                     get(step, "incoming"), get(step, "saved"),
                                     get(step, "gradients"), get(step, "shortcuts"),
                                     step.attr("edge").cast<std::optional<size_t>>()});
    }
  }
  return graph;
}

}  // namespace fused_act
