// The part of the software NPU that PyTorch only accepts in C++: memory, the
// device guard and tensor views. Every rule of the device is in Python.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <array>
#include <cwchar>
#include <map>
#include <mutex>

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr wchar_t kPoison = 0x7FFF7FFF;  // NaN in fp16, bf16 and fp32; a huge integer.
constexpr int kStreamPool = 32;          // torch_npu's NPUStream.cpp
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLargeAlignment = 16 << 10;  // kAlignRoundLarge, in NPUAllocatorConfig.h

struct Block {
  size_t size;
  int64_t pool;  // 0 outside graph pools.
  bool scratch = false;
};

struct State {
  std::mutex mutex;
  std::map<uintptr_t, Block> device, pinned;
  // A graph keeps using the blocks that were freed while it was captured. They are never split,
  // so workspaces, which are large, are kept apart from tensors.
  std::map<int64_t, std::array<std::multimap<size_t, void*>, 2>> pool_spares;
  int64_t capacity = 0, allocated = 0, reserved = 0, peak_allocated = 0, peak_reserved = 0;
  int device_count = 0, device_index = 0, streams_made = 0;
};
State& state = *new State;  // Never destroyed: tensors may outlive static objects.
thread_local int64_t current_stream = 0;
thread_local int64_t current_pool = 0;

c10::Device current_device() { return {kNpu, static_cast<c10::DeviceIndex>(state.device_index)}; }

auto find(std::map<uintptr_t, Block>& blocks, uintptr_t address) {
  auto block = blocks.upper_bound(address);
  if (block == blocks.begin()) return blocks.end();
  --block;
  return address < block->first + block->second.size ? block : blocks.end();
}

void* poisoned(size_t size, bool untouched = false) {
  size_t unit = size < kHugePage ? 64 : kHugePage;  // Filling small pages is mostly faults.
  auto* data = static_cast<wchar_t*>(std::aligned_alloc(unit, (size + 64 + unit) / unit * unit));
  TORCH_CHECK_WITH(OutOfMemoryError, data, "The host has no memory left for the software NPU.");
  if (untouched) return data;
#ifdef MADV_HUGEPAGE
  if (unit == kHugePage) madvise(data, size, MADV_HUGEPAGE);
#endif
  std::wmemset(data, kPoison, size / sizeof kPoison + 1);  // -O1 would not vectorise a loop.
  return data;
}

// A large block starts this far into a huge page, since torch_npu aligns it no further.
size_t skew(size_t size) { return size < kHugePage ? 0 : kLargeAlignment; }

void give_back(void* data) {
  size_t size = state.device.extract(uintptr_t(data)).mapped().size;
  state.reserved -= size;
  std::free(static_cast<char*>(data) - skew(size));
}

struct DeviceMemory final : c10::DeviceAllocator {
  static void release(void* data) {
    std::lock_guard lock(state.mutex);
    Block block = state.device.at(uintptr_t(data));
    state.allocated -= block.size;
    auto pool = state.pool_spares.find(block.pool);
    if (pool == state.pool_spares.end()) return give_back(data);
    pool->second[block.scratch].emplace(block.size, data);
  }
  c10::DataPtr allocate(size_t size) override { return take(size, false); }
  c10::DataPtr take(size_t size, bool scratch) {
    if (size == 0) return {nullptr, current_device()};
    std::lock_guard lock(state.mutex);
    void* data = nullptr;
    if (current_pool) {
      auto& spares = state.pool_spares[current_pool][scratch];
      if (auto spare = spares.lower_bound(size); spare != spares.end()) {
        std::tie(size, data) = *spare;
        spares.erase(spare);
      }
    }
    if (!data) {
      TORCH_CHECK_WITH(OutOfMemoryError, state.reserved + int64_t(size) <= state.capacity,
                       "NPU out of memory. Tried to allocate ", size >> 20, " MiB with ",
                       state.reserved >> 20, " of ", state.capacity >> 20,
                       " MiB in use. VLLM_ASCEND_SIM_GIB sets the software NPU's memory.");
      data = static_cast<char*>(poisoned(skew(size) + size, scratch)) + skew(size);
      state.device[uintptr_t(data)] = {size, current_pool, scratch};
      state.peak_reserved = std::max(state.peak_reserved, state.reserved += size);
    }
    state.peak_allocated = std::max(state.peak_allocated, state.allocated += size);
    return {data, data, &release, current_device()};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = state.allocated;
    stats.allocated_bytes[0].peak = state.peak_allocated;
    stats.reserved_bytes[0].current = state.reserved;
    stats.reserved_bytes[0].peak = state.peak_reserved;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {
    state.peak_allocated = state.allocated;
    state.peak_reserved = state.reserved;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {state.capacity - state.reserved, state.capacity};
  }
};
auto* device_memory = new DeviceMemory;

struct PinnedMemory final : at::HostAllocator {
  static void release(void* data) {
    std::lock_guard lock(state.mutex);
    state.pinned.erase(uintptr_t(data));
    std::free(data);
  }
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(state.mutex);
    void* data = poisoned(size);
    state.pinned[uintptr_t(data)] = {std::max<size_t>(size, 1), 0};
    return {data, data, &release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
auto* pinned_memory = new PinnedMemory;

// An event is a copy of its stream's clock, which streams.py keeps.
torch::jit::Stack call(const char* name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack;
}
c10::IValue& clock_of(void* event) { return *static_cast<c10::IValue*>(event); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(int64_t id) { return c10::Stream(c10::Stream::UNSAFE, current_device(), id); }
  static c10::IValue mark(const c10::Stream& on) { return call("npu_sim::mark", {on.id()})[0]; }

  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < state.device_count, "Invalid device ", device, ": only ",
                state.device_count, " are visible.");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) state.device_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    return stream(1 + state.streams_made++ % kStreamPool);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    auto clock = mark(on);
    if (!*event) *event = new c10::IValue;
    clock_of(*event) = clock;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<c10::IValue*>(event);
  }
  void block(void* event, const c10::Stream& on) const override {
    if (event) call("npu_sim::follow", {on.id(), clock_of(event)});
  }
  bool queryEvent(void* event) const override {
    return !event || call("npu_sim::poll", {clock_of(event)})[0].toBool();
  }
  void synchronizeEvent(void* event) const override {
    if (event) call("npu_sim::wait", {clock_of(event)});
  }
  bool queryStream(const c10::Stream& on) const override {
    return call("npu_sim::poll", {mark(on)})[0].toBool();
  }
  void synchronizeStream(const c10::Stream& on) const override { call("npu_sim::wait", {mark(on)}); }
  void synchronizeDevice(c10::DeviceIndex) const override { call("npu_sim::wait_for_all", {}); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return call("npu_sim::elapsed_ms", {clock_of(start), clock_of(end)})[0].toDouble();
  }
};

struct Generator final : at::CPUGeneratorImpl {
  Generator() {
    device_ = current_device();
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

void grow(const c10::Storage& storage, size_t size) {
  if (size <= storage.nbytes()) return;
  auto data = device_memory->allocate(size);
  if (storage.nbytes()) std::memcpy(data.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
  at::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(state.mutex);
    return find(state.pinned, uintptr_t(data)) != state.pinned.end();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    grow(storage, size);
  }
};

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  grow(self.storage(), (self.storage_offset() + self.numel()) * self.itemsize());
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage source, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(source));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return self;
}

// The same bytes as a host tensor, which does not own them.
at::Tensor host_alias(const at::Tensor& source) {
  size_t size = at::detail::computeStorageNbytes(source.sizes(), source.strides(), source.itemsize());
  c10::Storage storage({}, size, c10::DataPtr(source.data_ptr(), at::kCPU));
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, source.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides());
  return result;
}

// torch_npu's _weak_ref_tensor, which aliases the whole storage and keeps the offset (Module.cpp).
at::Tensor weak_alias(const at::Tensor& source) {
  const auto& owner = source.storage();
  c10::Storage storage({}, owner.nbytes(), c10::DataPtr(owner.mutable_data(), source.device()));
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kKeys, source.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(),
                                                      source.storage_offset());
  return result;
}

}  // namespace

// For kernels' bounds checks: the allocation around an address, if there is one.
extern "C" __attribute__((visibility("default"))) bool npu_sim_span(uintptr_t address, uintptr_t* span) {
  std::lock_guard lock(state.mutex);
  auto block = find(state.device, address);
  if (block == state.device.end()) return false;
  span[0] = block->first;
  span[1] = block->first + block->second.size;
  return true;
}

TORCH_LIBRARY_FRAGMENT(npu_sim, m) {
  m.def("set_capacity", [](int64_t capacity) { state.capacity = capacity; });
  m.def("start", [](int64_t device_count) {
    state.device_count = device_count;
    c10::SetAllocator(kNpu, device_memory);
    at::setHostAllocator(kNpu, pinned_memory);
    c10::impl::DeviceGuardImplRegistrar(kNpu, new Guard);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
  });
  m.def("host_alias", host_alias);
  m.def("weak_alias", weak_alias);
  m.def("scratch", [](int64_t size) {
    c10::Storage storage({}, size, device_memory->take(size, true));
    auto bytes = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kKeys,
                                                          caffe2::TypeMeta::Make<uint8_t>());
    bytes.unsafeGetTensorImpl()->set_sizes_contiguous({size});
    return bytes;
  });
  m.def("current_stream", [] { return current_stream; });
  m.def("use_pool", [](int64_t pool) { current_pool = pool; });
  m.def("pool_of", [](int64_t address) {
    std::lock_guard lock(state.mutex);
    auto block = find(state.device, address);
    return block == state.device.end() ? -1 : block->second.pool;
  });
  m.def("release_pool", [](int64_t pool) {
    std::lock_guard lock(state.mutex);
    for (auto& spares : state.pool_spares[pool])
      for (auto [size, data] : spares) give_back(data);
    state.pool_spares.erase(pool);
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
}
