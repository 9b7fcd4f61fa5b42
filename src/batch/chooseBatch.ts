import type { Lane } from "../core/Lane.js"
import type { Loan } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import { BATCH_MILLIS } from "./QueryStats.js"

const MOST_READS = 64

/**
 * Picks the waiters whose reads run on the connection that `first` has been granted. They come from its lane, in order of arrival,
 * beginning with `first`. `estimateOf` gives a read's expected milliseconds, or `Infinity` if it cannot be batched.
 */
export const chooseBatch = <T extends Loan>(
  state: PoolState<T>,
  first: T,
  estimateOf: (loan: T) => number
): Array<T> => {
  const { lanes, limits } = state
  const lane = first.lane as Lane<T>
  const connections = Math.max(1, lanes.partOf(lane, state.open))
  const chosen = [first]
  let millisLeft = BATCH_MILLIS - estimateOf(first)
  if (millisLeft < 0) return chosen
  // Callers are divided evenly among the connections, so that the work is spread over the server's cores.
  const callersPerConnection = Math.ceil((lane.waiting + lane.batched + lane.lent) / connections)
  const mostReads = Math.min(callersPerConnection, MOST_READS, limits.maxUses - first.slot!.uses + 1)
  // Without batches, a read on a pool of 10 could overtake the 9 callers on the other connections. It may skip no more.
  let maySkip = connections - 1
  lane.visit((loan) => {
    if (chosen.length >= mostReads) return false
    const estimatedMillis = estimateOf(loan)
    if (estimatedMillis > millisLeft) return maySkip-- > 0
    millisLeft -= estimatedMillis
    chosen.push(loan)
    return true
  })
  return chosen
}
