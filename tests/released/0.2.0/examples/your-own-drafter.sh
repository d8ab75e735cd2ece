specdec run target=smollm2-135m data.limit=3 drafter._target_=recycle.RecycleDrafter
