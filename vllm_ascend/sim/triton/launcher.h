// The entry point of a translated kernel. It follows the definition of `program`.

// SplitMix64, by Steele, Lea and Flood.
static u64 next_random(u64* state) {
  u64 bits = *state += 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

// Runs the programs one after another, in an order that `seed` decides: a card promises none.
// `order` has room for their numbers. Returns whether one left every allocation.
int launch(u64* arguments, i32* grid, u32* order, u64 seed, void* finder, void* watcher) {
  find_span = finder;
  watch = watcher;
  __builtin_memset(spans, 0, sizeof spans);
  u32 count = grid[0] * grid[1] * grid[2];
  for (u32 i = 0; i < count; i++) {
    u32 place = next_random(&seed) % (i + 1);
    order[i] = order[place];
    order[place] = i;
  }
  for (u32 i = 0; i < count; i++) {
    u32 number = order[i];
    i32 id[] = {number % grid[0], number / grid[0] % grid[1], number / grid[0] / grid[1]};
    if (program(arguments, grid, id, number)) return 1;
  }
  return 0;
}
