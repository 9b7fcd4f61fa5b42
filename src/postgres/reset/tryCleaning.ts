// Each connection tries its cleaning before it is first lent, and so finds out which kind the server takes.
import { describeError } from "../../diagnostics/words.js"
import { CannotClean } from "../../session/CannotClean.js"
import { ConnectAgain, type Link, type Run, tryAsking, UnexpectedReply } from "../../session/Wire.js"
import type { Cleaner } from "./Cleaner.js"

/** What the connections of one pool have found out about their server, or the proxy in front of it. */
export interface Findings {
  /** Its replies to the usual cleaning do not match the statements, so only `DISCARD ALL` is sent. */
  garblesCleaning: boolean
}

export interface Trial {
  readonly cleaner: Cleaner
  readonly link: Link
  readonly run: Run
  readonly clean: () => Promise<unknown>
  /** Why the connection has ended, if it has. */
  readonly loss: () => unknown
}

const MARK = "effect_connection_pool.mark"

/** A cleaning falls back on `DISCARD ALL` by itself. Some proxies answer that without passing it on, so it is checked. */
const cleanAndCheck = async ({ cleaner, link, run, clean }: Trial): Promise<void> => {
  cleaner.owe()
  await clean()
  if (!cleaner.onlyDiscards || link === "pooled") return
  await run({ text: `SET ${MARK} = 'left'` })
  cleaner.owe()
  await clean()
  const shown = await tryAsking(run, { text: `SHOW ${MARK}` })
  if (shown?.[0] === "left") throw new Error("DISCARD ALL has no effect")
}

/** Throws if no cleaning will do. */
export const tryCleaning = async (trial: Trial): Promise<void> => {
  const { cleaner } = trial
  const failure = await cleanAndCheck(trial).catch((error: Error) => error)
  const loss = trial.loss()
  if (loss instanceof UnexpectedReply && !cleaner.onlyDiscards) throw new ConnectAgain(loss.message)
  if (failure && loss && !(loss instanceof UnexpectedReply)) {
    failure.message += ` (while its session was being cleaned; if that always happens here, set reset: "never")`
    throw failure
  }
  if (cleaner.sequences.haveCache && (failure || cleaner.onlyDiscards)) {
    throw new CannotClean(
      "only DISCARD ALL would do here, and it would throw away the values that a sequence with CACHE has set aside",
      "give those sequences CACHE 1"
    )
  }
  if (!failure) return
  const cause = failure.cause ?? failure
  throw new CannotClean(
    `the server, or a proxy in front of it, does not allow that (${describeError(cause)})`,
    undefined,
    cause
  )
}
