import type { CloseReason, Limits, Slot } from "./model.js"

const LIFETIME_JITTER = 0.1
const SURPLUS_IDLE_TIMEOUT = 1_000

/** Connections that were opened together should not all retire together. `random` is in [0, 1). */
export const drawLifetime = (limits: Limits, random: number): number =>
  limits.maxLifetime * (1 - LIFETIME_JITTER * random)

/** Why a free connection may not be lent again, if there is a reason. `open` counts this one too. */
export const reasonToClose = (slot: Slot<any>, limits: Limits, open: number, now: number): CloseReason | undefined => {
  if (slot.closeReason) return slot.closeReason
  if (open > limits.maxSize) return "surplus"
  if (slot.uses >= limits.maxUses) return "uses"
  return now >= slot.expiresAt ? "lifetime" : undefined
}

/** When an idle connection closes if nobody borrows it. `open` and `idle` are the pool's counts. */
export const idleDeadline = (slot: Slot<any>, limits: Limits, open: number, idle: number): number => {
  if (open <= limits.minSize) return slot.expiresAt
  const timeout =
    idle > (limits.maxIdle ?? Infinity) ? Math.min(SURPLUS_IDLE_TIMEOUT, limits.idleTimeout) : limits.idleTimeout
  return Math.min(slot.expiresAt, slot.idleSince + timeout)
}

export const needsPing = (slot: Slot<any>, limits: Limits, now: number): boolean =>
  limits.canPing && (slot.suspect || now - slot.verifiedAt >= limits.validateAfter)
