/**
 * Names for the savepoints or cursors of one loan. They are used again, because the pool and the server keep what they
 * know of statements by their text, and an endless supply of new texts would push all else out.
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
