/* The struct that each version of CUPTI writes for each kind of record. */
#include <cupti.h>

typedef CUpti_ActivityAPI Call;
typedef CUpti_ActivityMarker2 Marker;

#if CUPTI_API_VERSION >= 130500
typedef CUpti_ActivityKernel13 Kernel;
typedef CUpti_ActivityMemcpy7 Memcpy;
typedef CUpti_ActivityMemcpyPtoP5 PeerCopy;
typedef CUpti_ActivityMemset5 Memset;
typedef CUpti_ActivityCudaEvent3 Event;
#else
#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel;
#else
typedef CUpti_ActivityKernel9 Kernel;
#endif
typedef CUpti_ActivityMemcpyPtoP4 PeerCopy;
typedef CUpti_ActivityMemset4 Memset;
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivityMemcpy6 Memcpy;
typedef CUpti_ActivityCudaEvent2 Event;
#else
typedef CUpti_ActivityMemcpy5 Memcpy;
typedef CUpti_ActivityCudaEvent Event;
#endif
#endif

#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivitySynchronization2 Sync;
typedef CUpti_ActivityOverhead3 Overhead;
#else
typedef CUpti_ActivitySynchronization Sync;
typedef CUpti_ActivityOverhead Overhead;
#endif
