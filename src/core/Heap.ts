interface Entry {
  heapIndex: number
}

/** A binary min-heap whose entries know their index, so that any of them can be removed. */
export class Heap<T extends Entry> {
  private readonly entries: Array<T> = []

  constructor(private readonly isBefore: (a: T, b: T) => boolean) {}

  get first(): T | undefined {
    return this.entries[0]
  }

  add(entry: T): void {
    this.entries.push(entry)
    this.settle(entry, this.entries.length - 1)
  }

  remove(entry: T): void {
    const last = this.entries.pop()!
    if (last !== entry) this.settle(last, entry.heapIndex)
    entry.heapIndex = -1
  }

  private settle(entry: T, start: number): void {
    const { entries, isBefore } = this
    let index = start
    while (index > 0 && isBefore(entry, entries[(index - 1) >> 1]!)) {
      index = this.move((index - 1) >> 1, index)
    }
    for (let child = 2 * index + 1; child < entries.length; child = 2 * index + 1) {
      if (child + 1 < entries.length && isBefore(entries[child + 1]!, entries[child]!)) child++
      if (!isBefore(entries[child]!, entry)) break
      index = this.move(child, index)
    }
    entries[index] = entry
    entry.heapIndex = index
  }

  /** Returns the index that became free. */
  private move(from: number, to: number): number {
    const entry = this.entries[from]!
    this.entries[to] = entry
    entry.heapIndex = to
    return from
  }
}
