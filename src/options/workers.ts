const { navigator } = globalThis as { navigator?: { userAgent?: string } }

/** Whether this is workerd, the runtime of Cloudflare Workers. pg asks in the same way. */
export const isWorker: boolean = navigator?.userAgent === "Cloudflare-Workers"
