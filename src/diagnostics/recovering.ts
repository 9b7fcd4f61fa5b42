// An incident stays open for a while after its last bad moment. This is what a diagnosis says meanwhile.
import type { Diagnosis } from "./Diagnosis.js"
import type { Incident } from "./History.js"
import { formatMillis } from "./words.js"

/** When one of these verdicts is gone, so is its cause. Any other may be gone only until the next burst. */
const showsItsEnd = /^(leak|unreachable|suspended|closed)$/
/** For this long after a refusal, the next may be about to come. */
const STILL_REFUSING = 1_000

export const describeCounts = ({ timeouts, refusals, abandoned }: Incident): string =>
  `${timeouts} timed out, ${refusals} ${refusals === 1 ? "was" : "were"} refused and ${abandoned} gave up`

/** If the pool has room now, this repeats the `last` diagnosis with which it turned a caller away, `millisAgo`. */
export const duringIncident = (
  present: Diagnosis,
  incident: Incident,
  last: Diagnosis | undefined,
  millisAgo: number
): Diagnosis => {
  const isCalm = present.verdict === "healthy"
  if (!isCalm && present.verdict !== "full") return present
  if (!last || showsItsEnd.test(last.verdict) || last.verdict === present.verdict) {
    const message = `Recovering from incident ${incident.id}. ${present.message}`
    return isCalm ? { ...present, message, recovering: true } : present
  }
  const isRecovering = isCalm && millisAgo >= STILL_REFUSING
  const state = isRecovering ? "Recovering: nobody waits now." : "Callers are being turned away."
  const past = `In incident ${incident.id}, ${describeCounts(incident)}. This was the pool ${formatMillis(millisAgo)} ago.`
  return {
    ...last,
    ageMillis: millisAgo,
    message: `${state} ${past} ${last.message}`,
    ...(isRecovering && { recovering: true })
  }
}
