/**
 * Names for the savepoints or cursors of one loan. They are reused, because the pool and the server cache statements
 * by their text, and an endless supply of new texts would evict everything else.
 */
export class NamePool {
  private readonly free: Array<string> = []
  private count = 0

  constructor(private readonly prefix: string) {}

  take(): string {
    return this.free.pop() ?? `${this.prefix}_${this.count++}`
  }

  giveBack(name: string): void {
    this.free.push(name)
  }
}
